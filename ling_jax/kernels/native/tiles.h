// The inner loops of a matmul: M rows of activations by V vectors of outputs, summed in registers.
//
// Each result is summed in the order of its inputs, whatever M and V are. So a token's numbers do
// not depend on the others in its batch.
#pragma once

#include "codecs.h"
#include "operands.h"

namespace ling {
namespace {

constexpr int kMaxVectors = 4;

struct Tile {
  const Matrix* matrix;
  const char* const* rows;
  const char *weights[kMaxVectors], *scales[kMaxVectors];
  // It prefetches from `ahead` bytes past each panel's start, `pace` more for each line it reads.
  int64_t ahead, pace;
  float* out;
  int64_t gap;              // in outputs, from each of its panels to the next
  int64_t stride, vectors;  // those past `vectors` repeat the last, and are not stored
};

LING_INLINE int64_t OutputOf(int64_t vector, int64_t gap) {
  return vector / kPanelVectors * gap + vector % kPanelVectors * kLanes;
}

// A tile's pointers, copied where they can stay in registers.
template <int M, int V>
struct Cursor {
  const char *rows[M], *weights[V];
  int64_t ahead, pace;

  LING_INLINE explicit Cursor(const Tile& tile) : ahead(tile.ahead), pace(tile.pace) {
    LING_UNROLL for (int m = 0; m < M; ++m) rows[m] = tile.rows[m];
    LING_UNROLL for (int v = 0; v < V; ++v) weights[v] = tile.weights[v];
  }

  // Each call loads the words afresh, since no register is free to keep them.
  LING_INLINE Words Read(int v, int64_t word) {
    asm volatile("" : "+r"(weights[v]));
    return Load<Words>(weights[v] + word * kLine);
  }

  LING_INLINE void Prefetch() {
    LING_UNROLL for (int v = 0; v < V; v += kPanelVectors) {
      __builtin_prefetch(weights[v] + ahead, 0, 2);
    }
    ahead += pace;
  }
};

template <int M, int V>
LING_INLINE void StoreTile(const Tile& tile, const Floats (&sums)[M][V]) {
  LING_UNROLL for (int m = 0; m < M; ++m) {
    LING_UNROLL for (int v = 0; v < V; ++v) {
      if (v < tile.vectors) Store(tile.out + m * tile.stride + OutputOf(v, tile.gap), sums[m][v]);
    }
  }
}

// Any format, with its weights widened exactly to float32.
template <Format kFormat>
struct FloatTiles {
  template <int M, int V>
  static void Run(const Tile& tile) {
    constexpr int kElements = ElementsInWord(kFormat);
    constexpr bool kIsScaled = kElements > 2;
    const int64_t words = tile.matrix->inputs / kElements;
    Cursor<M, V> at(tile);
    Floats sums[M][V] = {}, scales[V] = {};
    for (int64_t word = 0; word < words; ++word) {
      if (kIsScaled && word * kElements % kGroup == 0) {
        LING_UNROLL for (int v = 0; v < V; ++v) {
          scales[v] = LoadScales<kFormat>(*tile.matrix, tile.scales[v], word * kElements / kGroup);
        }
      }
      at.Prefetch();
      _Pragma("GCC unroll 2") for (int i = 0; i < kElements; ++i) {
        Floats w[V];
        LING_UNROLL for (int v = 0; v < V; ++v) {
          w[v] = Decode<kFormat>(at.Read(v, word), i);
          if (kIsScaled) w[v] *= scales[v];
        }
        LING_UNROLL for (int m = 0; m < M; ++m) {
          const Floats x = Splat(Load<float>(at.rows[m] + 4 * (word * kElements + i)));
          LING_UNROLL for (int v = 0; v < V; ++v) sums[m][v] = Materialised(sums[m][v] + w[v] * x);
        }
      }
    }
    StoreTile(tile, sums);
  }
};

#ifdef LING_BFLOAT_DOTS
struct Bfloat16Tiles {
  template <int M, int V>
  static void Run(const Tile& tile) {
    const int64_t words = tile.matrix->inputs / 2;
    Cursor<M, V> at(tile);
    Floats sums[M][V] = {};
    for (int64_t word = 0; word < words; ++word) {
      at.Prefetch();
      Words w[V];
      LING_UNROLL for (int v = 0; v < V; ++v) w[v] = at.Read(v, word);
      LING_UNROLL for (int m = 0; m < M; ++m) {
        const Words x = SplatWord(at.rows[m] + 4 * word);
        LING_UNROLL for (int v = 0; v < V; ++v) sums[m][v] = AddBfloats(sums[m][v], w[v], x);
      }
    }
    StoreTile(tile, sums);
  }
};
#endif

#if LING_LANES > 4
// Adds the products of one word of 8-bit weights with four 16-bit activations.
template <int M, int V>
LING_INLINE void AddWordByShorts(Cursor<M, V>& at, int64_t word, Ints (&sums)[M][V]) {
  LING_UNROLL for (int is_odd = 0; is_odd < 2; ++is_odd) {
    Shorts w[V];
    LING_UNROLL for (int v = 0; v < V; ++v) {
      const Shorts pairs = Shorts(at.Read(v, word));
      w[v] = (is_odd ? pairs : pairs << 8) >> 8;
    }
    LING_UNROLL for (int m = 0; m < M; ++m) {
      const Shorts x = Shorts(SplatWord(at.rows[m] + 8 * word + 4 * is_odd));
      LING_UNROLL for (int v = 0; v < V; ++v) sums[m][v] = AddShorts(sums[m][v], w[v], x);
    }
  }
}

// 8-bit weights by 16-bit activations.
struct Int8Tiles {
  template <int M, int V>
  static void Run(const Tile& tile) {
    const int64_t inputs = tile.matrix->inputs;
    Cursor<M, V> at(tile);
    Floats totals[M][V] = {};
    for (int64_t group = 0; group < inputs / kGroup; ++group) {
      Ints sums[M][V] = {};
      _Pragma("GCC unroll 2") for (int64_t word = 8 * group; word < 8 * group + 8; ++word) {
        at.Prefetch();
        AddWordByShorts(at, word, sums);
      }
      LING_UNROLL for (int v = 0; v < V; ++v) {
        const Floats scales = LoadScales<Format::kInt8>(*tile.matrix, tile.scales[v], group);
        LING_UNROLL for (int m = 0; m < M; ++m) totals[m][v] += ToFloats(sums[m][v]) * scales;
      }
    }
    LING_UNROLL for (int m = 0; m < M; ++m) {
      LING_UNROLL for (int v = 0; v < V; ++v) totals[m][v] *= Load<float>(at.rows[m] + 2 * inputs);
    }
    StoreTile(tile, totals);
  }
};

// 8-bit weights by 8-bit activations. A whole row is summed as integers, and scaled once.
struct W8a8Tiles {
  // The dot instructions take one factor as unsigned, so the weights are raised by this.
  static constexpr int kOffset = sizeof(Step) == 1 ? 128 : 0;

  template <int M, int V>
  static void Run(const Tile& tile) {
    const int64_t inputs = tile.matrix->inputs;
    Cursor<M, V> at(tile);
    auto end = [&](int m) { return Load<StepsEnd>(at.rows[m] + sizeof(Step) * inputs); };
    Ints sums[M][V];
    LING_UNROLL for (int m = 0; m < M; ++m) {
      LING_UNROLL for (int v = 0; v < V; ++v) sums[m][v] = Ints{} - kOffset * end(m).sum;
    }
    for (int64_t word = 0; word < inputs / 4; ++word) {
      at.Prefetch();
      AddWord(at, word, sums);
    }
    Floats totals[M][V];
    LING_UNROLL for (int m = 0; m < M; ++m) {
      LING_UNROLL for (int v = 0; v < V; ++v) {
        const Floats scales = Load<Floats>(tile.scales[v]);
        totals[m][v] = ToFloats(sums[m][v]) * scales * end(m).scale;
      }
    }
    StoreTile(tile, totals);
  }

  template <int M, int V>
  static LING_INLINE void AddWord(Cursor<M, V>& at, int64_t word, Ints (&sums)[M][V]) {
#ifdef LING_INTEGER_DOTS
    Words w[V];
    LING_UNROLL for (int v = 0; v < V; ++v) w[v] = at.Read(v, word) ^ 0x80808080;
    LING_UNROLL for (int m = 0; m < M; ++m) {
      const Words x = SplatWord(at.rows[m] + 4 * word);
      LING_UNROLL for (int v = 0; v < V; ++v) {
        sums[m][v] = Materialised(AddBytes(sums[m][v], w[v], x));
      }
    }
#else
    AddWordByShorts(at, word, sums);  // sums of bytes would saturate
#endif
  }
};

// 4-bit weights, as unsigned bytes with an offset, by 8-bit activations.
template <Format kFormat>
struct NibbleTiles {
  static constexpr bool kIsFloat = kFormat == Format::kMxfp4;

  static LING_INLINE Words Unpack(Words words, bool is_odd) {
    const Words nibbles = (is_odd ? words >> 4 : words) & 0x0f0f0f0f;
    if (!kIsFloat) return nibbles;
    // Twice each value, plus the offset.
    constexpr uint32_t kTable[] = {0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608};
    Words table;
    LING_UNROLL for (int lane = 0; lane < kLanes; ++lane) table[lane] = kTable[lane % 4];
    return LookUpBytes(table, nibbles);
  }

  template <int M, int V>
  static void Run(const Tile& tile) {
    const int64_t groups = tile.matrix->inputs / kGroup;
    Cursor<M, V> at(tile);
    Floats totals[M][V] = {};
    for (int64_t group = 0; group < groups; ++group) {
      auto x = [&](int m) { return reinterpret_cast<const ByteGroup*>(at.rows[m]) + group; };
      Ints sums[M][V];
      LING_UNROLL for (int m = 0; m < M; ++m) {
        LING_UNROLL for (int v = 0; v < V; ++v) sums[m][v] =
            Ints(SplatWord(x(m)->start + kIsFloat));
      }
      LING_UNROLL for (int step = 0; step < 8; ++step) {
        if (step % 2 == 0) at.Prefetch();
        Words w[V];
        LING_UNROLL for (int v = 0; v < V; ++v) {
          w[v] = Unpack(at.Read(v, 4 * group + step / 2), step % 2);
        }
        LING_UNROLL for (int m = 0; m < M; ++m) {
          const Words values = SplatWord(x(m)->values + 4 * step);
          LING_UNROLL for (int v = 0; v < V; ++v) sums[m][v] = AddBytes(sums[m][v], w[v], values);
        }
      }
      LING_UNROLL for (int v = 0; v < V; ++v) {
        Floats scales = LoadScales<kFormat>(*tile.matrix, tile.scales[v], group);
        if (kIsFloat) scales *= 0.5f;
        LING_UNROLL for (int m = 0; m < M; ++m) {
          totals[m][v] += ToFloats(FinishBytes(sums[m][v])) * (scales * x(m)->scale);
        }
      }
    }
    StoreTile(tile, totals);
  }
};
#endif

}  // namespace
}  // namespace ling
