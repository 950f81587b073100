// Products of one vector with a matrix that is not in panels.
#pragma once

#include "simd.h"

namespace ling {
namespace {

LING_INLINE Floats LoadWide(const float* from, int64_t count) { return LoadPart(from, count); }

LING_INLINE Floats LoadWide(const uint16_t* from, int64_t count) {
  if (count >= kLanes) return Floats(LoadHalves(from) << 16);
  uint16_t padded[kLanes] = {};
  __builtin_memcpy(padded, from, 2 * count);
  return Floats(LoadHalves(padded) << 16);
}

// Four rows at a time. Past the end, the last is taken again with no weight.
template <class T>
void MultiplyVector(const VectorProduct& work, const T* matrix) {
  const int64_t columns = work.columns;
  if (work.sums_rows) __builtin_memset(work.out, 0, 4 * columns);
  for (int64_t first = 0; first < work.rows; first += 4) {
    const T* rows[4];
    Floats each[4] = {};  // its factor, or its sum
    LING_UNROLL for (int r = 0; r < 4; ++r) {
      rows[r] = matrix + Least(first + r, work.rows - 1) * columns;
      if (work.sums_rows && first + r < work.rows) each[r] = Splat(work.x[first + r]);
    }
    for (int64_t i = 0; i < columns; i += kLanes) {
      __builtin_prefetch(rows[0] + 8 * columns + 4 * i, 0, 3);
      Floats x = LoadPart((work.sums_rows ? work.out : work.x) + i, columns - i);
      LING_UNROLL for (int r = 0; r < 4; ++r) {
        const Floats w = LoadWide(rows[r] + i, columns - i);
        work.sums_rows ? x += w * each[r] : each[r] += w * x;
      }
      if (work.sums_rows) StorePart(work.out + i, x, columns - i);
    }
    for (int r = 0; r < Least(4, work.rows - first) && !work.sums_rows; ++r) {
      float total = 0;
      LING_UNROLL for (int lane = 0; lane < kLanes; ++lane) total += each[r][lane];
      work.out[first + r] = total;
    }
  }
}

void RunVectorProduct(const VectorProduct& work) {
  work.is_bfloat16 ? MultiplyVector(work, reinterpret_cast<const uint16_t*>(work.matrix))
                   : MultiplyVector(work, reinterpret_cast<const float*>(work.matrix));
}

}  // namespace
}  // namespace ling
