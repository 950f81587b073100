// The instructions that move elements by position or by value: gathers, scatter and sorting.
#pragma once

#include "execute.h"

namespace ascend {

// A position counts elements from the start of a tile: row * pitch + column.
void Gather(const Argument& result, const Argument& table, const Argument& positions);
// Zeroes the result first. Of two writes to one position, the later wins.
void Scatter(const Argument& result, const Argument& values, const Argument& positions);
// Takes every second or every fourth element of a row.
void GatherByPattern(const Argument& result, const Argument& source, Word pattern);

// A pair is a float32 key, then its position. Both sorts are descending and stable.
void SortRuns(const Argument& pairs, const Argument& keys, const Argument& positions);
// Merges each four neighbouring runs of `run` pairs.
void MergeRuns(const Argument& result, const Argument& pairs, int64_t run);

}  // namespace ascend
