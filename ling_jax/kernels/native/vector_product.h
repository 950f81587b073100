// Products of one vector with a matrix that is not in panels.
#pragma once

#include "simd.h"

namespace ling {
namespace {

LING_INLINE Floats LoadWide(const float* from) { return Load<Floats>(from); }
LING_INLINE Floats LoadWide(const uint16_t* from) { return Floats(LoadHalves(from) << 16); }
LING_INLINE float Widen(float x) { return x; }
LING_INLINE float Widen(uint16_t x) { return FromBfloat16(x); }

// R rows at once, from `first` on.
template <int R, bool kSumsRows, class T>
LING_INLINE void MultiplyRows(const VectorProduct& work, const T* matrix, int64_t first) {
  const int64_t columns = work.columns, whole = columns / kLanes * kLanes;
  const T* const rows = matrix + first * columns;
  const float* const x = work.x;
  float* const out = work.out;
  Floats each[R];  // its factor, or its sum
  LING_UNROLL for (int r = 0; r < R; ++r) each[r] = kSumsRows ? Splat(x[first + r]) : Floats{};
  for (int64_t i = 0; i < whole; i += kLanes) {
    Floats across = Load<Floats>((kSumsRows ? out : x) + i);
    LING_UNROLL for (int r = 0; r < R; ++r) {
      __builtin_prefetch(rows + (R + r) * columns + i);
      const Floats w = LoadWide(rows + r * columns + i);
      kSumsRows ? across += w * each[r] : each[r] += w * across;
    }
    if (kSumsRows) Store(out + i, across);
  }
  LING_UNROLL for (int r = 0; r < R; ++r) {
    float total = 0;
    for (int64_t i = whole; i < columns; ++i) {
      const float w = Widen(rows[r * columns + i]);
      kSumsRows ? out[i] += w * x[first + r] : total += w * x[i];
    }
    LING_UNROLL for (int lane = 0; lane < kLanes; ++lane) total += each[r][lane];
    if (!kSumsRows) out[first + r] = total;
  }
}

template <bool kSumsRows, class T>
void MultiplyVector(const VectorProduct& work, const T* matrix) {
  if (kSumsRows) __builtin_memset(work.out, 0, 4 * work.columns);
  int64_t row = 0;
  for (; row + 4 <= work.rows; row += 4) MultiplyRows<4, kSumsRows>(work, matrix, row);
  for (; row < work.rows; ++row) MultiplyRows<1, kSumsRows>(work, matrix, row);
}

void RunVectorProduct(const VectorProduct& work) {
  auto run = [&](const auto* matrix) {
    work.sums_rows ? MultiplyVector<true>(work, matrix) : MultiplyVector<false>(work, matrix);
  };
  work.is_bfloat16 ? run(reinterpret_cast<const uint16_t*>(work.matrix))
                   : run(reinterpret_cast<const float*>(work.matrix));
}

}  // namespace
}  // namespace ling
