// The cube's matmul. Like the hardware, it works in whole 16 x 16 result fractals.
#pragma once

#include <vector>

#include "conversions.h"
#include "execute.h"
#include "numbers.h"
#include "sparsity.h"

namespace ascend {

inline constexpr int64_t kFractal = 16;

// Keeps kRows x (kVectors * kLanes) sums in registers for all the depth that counts.
template <int kLanes, int kRows, int kVectors>
void MultiplyPanel(const Argument& c, const Argument& a, const Argument& b,
                   const Sparsity& sparsity, int64_t column, bool accumulate) {
  static_assert(Sparsity::kBand % kRows == 0);
  const Span right_span = sparsity.OfColumns(column, kVectors * kLanes);
  typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
  for (int64_t row = 0; row < c.rows; row += kRows) {
    const auto [begin, end] = sparsity.OfRow(row).Within(right_span);
    Vector sums[kRows][kVectors] = {};
    for (int64_t k = begin; k < end; ++k) {
      const Vector* right = reinterpret_cast<const Vector*>(b.Row<float>(k) + column);
      for (int i = 0; i < kRows; ++i) {
        const float left = a.Row<float>(row + i)[k];
        for (int j = 0; j < kVectors; ++j) sums[i][j] += left * right[j];
      }
    }
    for (int i = 0; i < kRows; ++i) {
      Vector* out = reinterpret_cast<Vector*>(c.Row<float>(row + i) + column);
      for (int j = 0; j < kVectors; ++j) out[j] = accumulate ? out[j] + sums[i][j] : sums[i][j];
    }
  }
}

// A float32 copy of a 16-bit tile. Their products are exact in float32.
inline Argument Widen(const Argument& tile, std::vector<float>& storage) {
  if (tile.dtype == DType::kF32) return tile;
  storage.resize(std::max<size_t>(storage.size(), (tile.rows + kFractal) * tile.row_step));
  Argument wide = tile;
  wide.data = reinterpret_cast<std::byte*>(storage.data());
  wide.dtype = DType::kF32;
  Convert(wide, tile, Word::kRint);
  return wide;
}

inline void MultiplyIntegers(const Argument& c, const Argument& a, const Argument& b,
                             bool accumulate) {
  const int64_t columns = c.columns;
  for (int64_t row = 0; row < c.rows; ++row) {
    int32_t* out = c.Row<int32_t>(row);
    if (!accumulate) std::fill_n(out, columns, 0);
    for (int64_t k = 0; k < a.columns; ++k) {
      const int32_t left = a.Row<int8_t>(row)[k];
      const int8_t* right = b.Row<int8_t>(k);
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i) out[i] += left * right[i];
    }
  }
}

template <int kLanes>
void Multiply(const Argument& c, const Argument& a, const Argument& b, bool accumulate) {
  if (a.dtype == DType::kI8) return MultiplyIntegers(c, a, b, accumulate);
  thread_local std::vector<float> left_storage, right_storage;
  const Argument left = Widen(a, left_storage), right = Widen(b, right_storage);
  const Sparsity sparsity(c, left, right);
  int64_t column = 0;
  if constexpr (kLanes == 16) {  // with 32 registers there is room for a wider panel
    for (; column + 4 * kLanes <= c.columns; column += 4 * kLanes) {
      MultiplyPanel<kLanes, 4, 4>(c, left, right, sparsity, column, accumulate);
    }
  }
  constexpr int kVectors = kFractal / kLanes;
  for (; column < c.columns; column += kFractal) {
    MultiplyPanel<kLanes, 8 / kVectors, kVectors>(c, left, right, sparsity, column, accumulate);
  }
}

}  // namespace ascend
