// What both attention kernels share: finding a query's keys, and writing its result.
#pragma once

#include "simd.h"

namespace ling {
namespace {

constexpr float kNoPeak = -1e30f;  // finite, so that a query which sees no key makes no NaN

// Finds the cache entries of `count` keys from `first` on.
template <class Stored>
LING_INLINE void FindEntries(const Attention& work, int64_t first, int64_t count,
                             const Stored** entries) {
  int64_t page = first / work.page_size, within = first % work.page_size;
  for (int64_t key = 0; key < count; ++page, within = 0) {
    const Stored* entry = static_cast<const Stored*>(work.pages) +
                          (work.table[page] * work.page_size + within) * work.entry_stride;
    for (const int64_t end = Least(count, key + work.page_size - within); key < end; ++key) {
      entries[key] = entry;
      entry += work.entry_stride;
    }
  }
}

// Returns the number of this rank's keys that a query may see.
LING_INLINE int32_t VisibleKeys(const Attention& work, int64_t query) {
  const int64_t position = work.position + (work.first_query + query) / work.group;
  return Least(KeysBefore(position + 1, work.page_size, work.ways), work.last_key);
}

// Writes a query's result, from its weighted sum of values, whose channels lie `stride` apart.
LING_INLINE void WriteResult(const Attention& work, int64_t query, const float* sum, int64_t stride,
                             float peak, float total) {
  const int64_t place = PlaceOf(work, query, work.out_heads);
  const float divisor = total == 0 ? 1 : total, inverse = 1 / divisor;
  float* const out = work.out + place * work.rank;
  for (int64_t i = 0; i < work.rank; ++i) out[i] = sum[i * stride] * inverse;
  work.log_sums[place] = peak + __builtin_logf(divisor);
}

}  // namespace
}  // namespace ling
