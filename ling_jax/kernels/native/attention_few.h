// Attention for the few queries of a decode step, which would leave most of a panel empty. A key's
// channels lie across the lanes, and are read straight from the pages.
#pragma once

#include "attention_pages.h"

namespace ling {
namespace {

constexpr int kFewTogether = 4;               // queries whose sums are in registers at once
constexpr int kFewColumns = kRegisters / 8;   // the keys, or vectors of a value, that they meet
constexpr int kFewKeys = 2 * kAttentionKeys;  // in a block
constexpr int kKeysAhead = 16;                // how far ahead of the scores the cache is prefetched

LING_INLINE Floats LoadWidened(const float* from) { return Load<Floats>(from); }
LING_INLINE Floats LoadWidened(const uint16_t* from) { return Floats(LoadHalves(from) << 16); }

// Returns the sums of the even and the odd lanes of `a`, followed by those of `b`.
LING_INLINE Floats AddNeighbours(Floats a, Floats b) {
#ifdef __clang__
  Floats sums;
  LING_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
    sums[i] = a[2 * i] + a[2 * i + 1];
    sums[i + kLanes / 2] = b[2 * i] + b[2 * i + 1];
  }
  return sums;
#else
  const Ints even = 2 * LaneNumbers();
  return __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
#endif
}

// For N = kLanes, returns a vector whose lane i is the sum of the lanes of `vectors[i]`.
template <int N = kLanes>
LING_INLINE Floats SumEach(const Floats* vectors) {
  if constexpr (N == 1) {
    return *vectors;
  } else {
    return AddNeighbours(SumEach<N / 2>(vectors), SumEach<N / 2>(vectors + N / 2));
  }
}

// The running softmax of one query.
struct FewState {
  const float* q;
  float* sum;  // of the weighted values
  Floats totals;
  float peak;
  int32_t visible;
  Floats weights[kFewKeys / kLanes];  // of the current block. They begin as its scores
};

// Scores kLanes keys for M queries, as their vector `column` of weights.
template <int M, class Stored>
LING_INLINE void ScoreKeys(const Attention& work, const Stored* const* entries, int64_t column,
                           FewState* states) {
  const int64_t entry_bytes = EntryWidth(work) * sizeof(Stored);
  Floats products[M][kLanes];
  for (int key = 0; key < kLanes; key += kFewColumns) {
    for (int64_t byte = 0; byte < entry_bytes; byte += kLine) {
      LING_UNROLL for (int k = 0; k < kFewColumns; ++k) {
        __builtin_prefetch(reinterpret_cast<const char*>(entries[key + k + kKeysAhead]) + byte);
      }
    }
    Floats sums[M][kFewColumns] = {};
    for (int64_t i = 0; i < work.width; i += kLanes) {
      LING_UNROLL for (int k = 0; k < kFewColumns; ++k) {
        const Floats channels = LoadWidened(entries[key + k] + i);
        LING_UNROLL for (int m = 0; m < M; ++m) sums[m][k] +=
            channels * Load<Floats>(states[m].q + i);
      }
    }
    LING_UNROLL for (int m = 0; m < M; ++m) {
      LING_UNROLL for (int k = 0; k < kFewColumns; ++k) products[m][key + k] = sums[m][k];
    }
  }
  LING_UNROLL for (int m = 0; m < M; ++m) states[m].weights[column] =
      SumEach(products[m]) * work.scale;
}

// Turns a block's scores into weights, and returns the factor by which the earlier ones shrink.
inline float SoftmaxBlock(FewState& state, int32_t first_key, int columns) {
  Floats peaks = Splat(state.peak);
  for (int column = 0; column < columns; ++column) {
    const Ints keys = LaneNumbers() + (first_key + column * kLanes);
    Floats& scores = state.weights[column];
    scores = keys < state.visible ? scores : Splat(-__builtin_inff());
    peaks = AtLeast(peaks, scores);
  }
  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  const Floats shrink = Exp(Splat(state.peak - peak));
  state.peak = peak;
  state.totals *= shrink;
  for (int column = 0; column < columns; ++column) {
    state.totals += state.weights[column] = Exp(state.weights[column] - peak);
  }
  return shrink[0];
}

// Adds V vectors of each key's value, from `channel` on, to the sums of M queries.
template <int M, int V, class Stored>
LING_INLINE void WeighValues(const Attention& work, const Stored* const* entries, int64_t count,
                             int64_t channel, const float* shrink, FewState* states) {
  Floats sums[M][V];
  LING_UNROLL for (int m = 0; m < M; ++m) {
    LING_UNROLL for (int v = 0; v < V; ++v) {
      sums[m][v] = Load<Floats>(states[m].sum + channel + v * kLanes) * shrink[m];
    }
  }
  for (int64_t key = 0; key < count; ++key) {
    LING_UNROLL for (int v = 0; v < V; ++v) {
      const Floats value = LoadWidened(entries[key] + work.value_start + channel + v * kLanes);
      LING_UNROLL for (int m = 0; m < M; ++m) {
        sums[m][v] += value * reinterpret_cast<const float*>(states[m].weights)[key];
      }
    }
  }
  LING_UNROLL for (int m = 0; m < M; ++m) {
    LING_UNROLL for (int v = 0; v < V; ++v) Store(states[m].sum + channel + v * kLanes, sums[m][v]);
  }
}

// Adds a block of `count` keys to the states of `queries` queries, M at a time.
template <class Stored, int M = kFewTogether>
void AddKeys(const Attention& work, const Stored* const* entries, int64_t first, int64_t count,
             FewState* states, int64_t queries) {
  const int columns = (count + kLanes - 1) / kLanes;
  for (; queries >= M; queries -= M, states += M) {
    for (int column = 0; column < columns; ++column) {
      ScoreKeys<M>(work, entries + column * kLanes, column, states);
    }
    float shrink[M];
    for (int m = 0; m < M; ++m) shrink[m] = SoftmaxBlock(states[m], first, columns);
    int64_t channel = 0;
    for (; channel + kFewColumns * kLanes <= work.rank; channel += kFewColumns * kLanes) {
      WeighValues<M, kFewColumns>(work, entries, count, channel, shrink, states);
    }
    for (; channel < work.rank; channel += kLanes) {
      WeighValues<M, 1>(work, entries, count, channel, shrink, states);
    }
  }
  if constexpr (M > 1) AddKeys<Stored, M - 1>(work, entries, first, count, states, queries);
}

// `scratch` holds each query's weighted sum. Keys and values are whole numbers of vectors.
template <class Stored>
void AttendFew(const Attention& work, float* scratch) {
  FewState states[kFewQueries];
  __builtin_memset(scratch, 0, 4 * work.queries * work.rank);
  for (int64_t query = 0; query < work.queries; ++query) {
    FewState& state = states[query];
    state.q = work.q + PlaceOf(work, query, work.heads) * work.width;
    state.sum = scratch + query * work.rank;
    state.totals = Floats{};
    state.peak = kNoPeak;
    state.visible = VisibleKeys(work, query);
  }
  for (int64_t first = work.first_key; first < work.last_key; first += kFewKeys) {
    constexpr int64_t kEntries = kFewKeys + kKeysAhead;
    const Stored* entries[kEntries];
    const int64_t found = Least(kEntries, work.last_key - first);
    FindEntries(work, first, found, entries);
    // The last key stands in for those past the end, whose scores are masked.
    for (int64_t key = found; key < kEntries; ++key) entries[key] = entries[found - 1];
    AddKeys(work, entries, first, Least(kFewKeys, found), states, work.queries);
  }
  for (int64_t query = 0; query < work.queries; ++query) {
    const FewState& state = states[query];
    float total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += state.totals[lane];
    WriteResult(work, query, state.sum, 1, state.peak, total);
  }
}

}  // namespace
}  // namespace ling
