#include "permutations.h"

#include <algorithm>
#include <string>
#include <vector>

#include "vector_unit.h"

namespace ascend {
namespace {

constexpr int kSortedRun = 32;  // the keys that TSORT32 sorts together

struct Pair {
  int32_t key, position;
};

// An integer that orders as the float with these bits does. The two zeros are equal, and a NaN
// lies beyond the infinity of its sign, which the PTO headers rely on to pad a run.
int32_t OrderOf(int32_t bits) { return bits < 0 ? -(bits & INT32_MAX) : bits; }

bool Precedes(Pair a, Pair b) { return OrderOf(a.key) > OrderOf(b.key); }

// Returns a position, if it is that of one of the tile's elements.
int32_t Inside(const Argument& tile, int32_t position) {
  const bool is_padded = tile.row_step != tile.columns;
  if (position >= 0 && position < tile.rows * tile.row_step &&
      !(is_padded && position % int32_t(tile.row_step) >= tile.columns)) {
    return position;
  }
  throw InstructionFault("has the position " + std::to_string(position) + ", outside its tile of " +
                         std::to_string(tile.rows) + " x " + std::to_string(tile.columns));
}

struct Stride {
  int first, step;
};

// A pattern's digits are the bits of a mask, so its last digit is the first element's.
Stride StrideOf(Word pattern) {
  switch (pattern) {
    case Word::kP0101: return {0, 2};
    case Word::kP1010: return {1, 2};
    case Word::kP0001: return {0, 4};
    case Word::kP0010: return {1, 4};
    case Word::kP0100: return {2, 4};
    case Word::kP1000: return {3, 4};
    default: throw InstructionFault("names no pattern");
  }
}

}  // namespace

void Gather(const Argument& result, const Argument& table, const Argument& positions) {
  if (SizeOf(result.dtype) != 4) FailOnType();
  const int32_t* elements = table.Row<int32_t>(0);
  for (int64_t row = 0; row < result.rows; ++row) {
    int32_t* out = result.Row<int32_t>(row);
    const int32_t* wanted = positions.Row<int32_t>(row);
    for (int64_t i = 0; i < result.columns; ++i) out[i] = elements[Inside(table, wanted[i])];
  }
}

void Scatter(const Argument& result, const Argument& values, const Argument& positions) {
  if (SizeOf(result.dtype) != 4) FailOnType();
  int32_t* elements = result.Row<int32_t>(0);
  std::fill_n(elements, result.rows * result.row_step, 0);
  for (int64_t row = 0; row < positions.rows; ++row) {
    const int32_t *x = values.Row<int32_t>(row), *wanted = positions.Row<int32_t>(row);
    for (int64_t i = 0; i < positions.columns; ++i) elements[Inside(result, wanted[i])] = x[i];
  }
}

void GatherByPattern(const Argument& result, const Argument& source, Word pattern) {
  const Stride stride = StrideOf(pattern);
  const int64_t taken = (source.columns - stride.first + stride.step - 1) / stride.step;
  const int64_t count = std::min(result.columns, taken);
  WithBitsType(result.dtype, [&](auto type) {
    using T = decltype(type);
    T* out = result.Row<T>(0);
    const T* x = source.Row<T>(0) + stride.first;
    for (int64_t i = 0; i < count; ++i) out[i] = x[i * stride.step];
  });
}

void SortRuns(const Argument& pairs, const Argument& keys, const Argument& positions) {
  for (int64_t start = 0; start + kSortedRun <= keys.columns; start += kSortedRun) {
    const int32_t* key = keys.Row<int32_t>(0) + start;
    const int32_t* position = positions.Row<int32_t>(0) + start;
    int32_t order[kSortedRun];
    std::transform(key, key + kSortedRun, order, OrderOf);
    // Counting the keys that precede each one has no branches, and so vectorises.
    for (int i = 0; i < kSortedRun; ++i) {
      int rank = 0;
      for (int j = 0; j < kSortedRun; ++j) rank += order[j] > order[i] - (j < i);
      pairs.Row<Pair>(0)[start + rank] = {key[i], position[i]};
    }
  }
}

void MergeRuns(const Argument& result, const Argument& pairs, int64_t run) {
  const int64_t count = pairs.columns / 2;
  if (run <= 0 || count % (4 * run)) {
    throw InstructionFault("cannot divide its pairs into fours of runs of " + std::to_string(run));
  }
  std::vector<Pair> halves(4 * run);
  const Pair *first = halves.data(), *second = first + 2 * run;
  for (int64_t start = 0; start < count; start += 4 * run) {
    for (int64_t half : {int64_t{0}, 2 * run}) {
      const Pair* x = pairs.Row<Pair>(0) + start + half;
      std::merge(x, x + run, x + run, x + 2 * run, halves.data() + half, Precedes);
    }
    std::merge(first, second, second, second + 2 * run, result.Row<Pair>(0) + start, Precedes);
  }
}

}  // namespace ascend
