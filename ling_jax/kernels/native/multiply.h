// Cuts a product into tiles, in an order that suits the caches.
#pragma once

#include "tiles.h"

namespace ling {
namespace {

constexpr int kTileRows = 6;
constexpr int64_t kBlockBytes = 192 << 10;  // of activations, which stay in L2 as the weights pass
constexpr int64_t kNearBytes = 1536;        // how far ahead a tile prefetches for itself

constexpr int VectorsFor(int64_t rows) { return kRegisters == 32 || rows <= 2 ? kMaxVectors : 2; }

using TileFunction = void (*)(const Tile&);

template <class Tiles>
TileFunction TileFor(int64_t rows) {
  static constexpr TileFunction kFunctions[kTileRows] = {
      Tiles::template Run<1, VectorsFor(1)>, Tiles::template Run<2, VectorsFor(2)>,
      Tiles::template Run<3, VectorsFor(3)>, Tiles::template Run<4, VectorsFor(4)>,
      Tiles::template Run<5, VectorsFor(5)>, Tiles::template Run<6, VectorsFor(6)>};
  return kFunctions[rows - 1];
}

TileFunction TileFor(Format format, Operand operand, int64_t rows) {
#ifdef LING_BFLOAT_DOTS
  if (operand == Operand::kBfloat16) return TileFor<Bfloat16Tiles>(rows);
#endif
#if LING_LANES > 4
  if (operand == Operand::kInt16) return TileFor<Int8Tiles>(rows);
  if (operand == Operand::kSteps) return TileFor<W8a8Tiles>(rows);
  if (operand == Operand::kInt8) {
    return format == Format::kInt4 ? TileFor<NibbleTiles<Format::kInt4>>(rows)
                                   : TileFor<NibbleTiles<Format::kMxfp4>>(rows);
  }
#else
  (void)operand;
#endif
  switch (format) {
    case Format::kFloat32: return TileFor<FloatTiles<Format::kFloat32>>(rows);
    case Format::kBfloat16: return TileFor<FloatTiles<Format::kBfloat16>>(rows);
    case Format::kFp8: return TileFor<FloatTiles<Format::kFp8>>(rows);
    case Format::kMxfp4: return TileFor<FloatTiles<Format::kMxfp4>>(rows);
    case Format::kW8a8:
    case Format::kInt8: return TileFor<FloatTiles<Format::kInt8>>(rows);
    default: return TileFor<FloatTiles<Format::kInt4>>(rows);
  }
}

// Rows are shared out evenly, so that no tile is left with too few to keep the pipes full.
// Each of a tile's panels comes from its own part of the matrix, since a core reads a few long
// streams faster than one. Several tiles share the prefetching of the panels that come next.
void MultiplyBlock(const Product& product, int64_t first_row, int64_t rows) {
  const Matrix& matrix = *product.matrix;
  const int64_t tiles = (rows + kTileRows - 1) / kTileRows, panel_bytes = kPanel * matrix.row_bytes;
  const int64_t columns = product.last - product.first, width = VectorsFor(rows) * kLanes;
  const int64_t fewer = rows / tiles, with_more = rows % tiles;
  const TileFunction functions[] = {TileFor(matrix.format, product.operand, fewer),
                                    TileFor(matrix.format, product.operand, fewer + !!with_more)};
  Tile tile{};
  tile.matrix = &matrix;
  tile.pace = (kLine + tiles - 1) / tiles;
  tile.stride = product.stride;
  tile.gap = (columns + width - 1) / width * kPanel;
  for (int64_t column = 0; column < tile.gap; column += kPanel) {
    tile.vectors = (columns - column + tile.gap - 1) / tile.gap * kPanelVectors;
    for (int v = 0; v < kMaxVectors; ++v) {
      const int64_t output =
          product.first + column + OutputOf(Least(v, tile.vectors - 1), tile.gap);
      tile.weights[v] = matrix.data + output / kPanel * panel_bytes + output % kPanel * 4;
      if (matrix.scales) tile.scales[v] = ScalesOf(matrix, output);
    }
    for (int64_t number = 0, row = first_row; number < tiles;
         row += fewer + (number++ < with_more)) {
      tile.rows = product.rows + row;
      tile.ahead = tiles == 1 ? kNearBytes : panel_bytes + panel_bytes * number / tiles;
      tile.out = product.out + row * product.stride + column;
      functions[number < with_more](tile);
    }
  }
}

void Multiply(const Product& product) {
  const int64_t sizes[] = {4, 4, 2, 2, 1, sizeof(Step)};  // by operand
  const int64_t row_bytes = sizes[int(product.operand)] * product.matrix->inputs;
  const int64_t most = (kBlockBytes / row_bytes / kTileRows + 1) * kTileRows;
  const int64_t blocks = (product.count + most - 1) / most;
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = product.count * block / blocks;
    MultiplyBlock(product, first, product.count * (block + 1) / blocks - first);
  }
}

}  // namespace
}  // namespace ling
