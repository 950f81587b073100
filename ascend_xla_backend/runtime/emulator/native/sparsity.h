// Finds the zeros that masks, triangles and padding leave in a matmul's float32 factors.
// The emulator skips them to save the host's time. The chip does not, and nor does the timing
// model.
#pragma once

#include <algorithm>
#include <vector>

#include "execute.h"
#include "numbers.h"

namespace ascend {

// A range of the contracted axis.
struct Span {
  int64_t begin, end;

  Span Within(Span other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// For each band of the left factor's rows and the right's columns, the span that is not zero.
class Sparsity {
 public:
  static constexpr int64_t kBand = 8;

  Sparsity(const Argument& result, const Argument& left, const Argument& right)
      : depth_(left.columns) {
    const bool left_has_zeros =
        Trim(rows_, result.rows, [&](auto row, auto k) { return IsZeroBlock(left, row, k); });
    const bool right_has_zeros = Trim(columns_, result.columns, [&](auto column, auto k) {
      return IsZeroBlock(right, k, column);
    });

    // A zero times an infinity or a NaN is a NaN, so such a product has to be made.
    const Span whole{0, depth_};
    if (left_has_zeros && !IsFinite(right, depth_, result.columns)) {
      rows_.assign(rows_.size(), whole);
    }
    if (right_has_zeros && !IsFinite(left, result.rows, depth_)) {
      columns_.assign(columns_.size(), whole);
    }
  }

  Span OfRow(int64_t row) const { return rows_[row / kBand]; }

  Span OfColumns(int64_t first, int64_t count) const {
    Span all{depth_, 0};
    const size_t stop = std::min<size_t>((first + count) / kBand, columns_.size());
    for (size_t band = first / kBand; band < stop; ++band) {
      if (columns_[band].begin == columns_[band].end) continue;
      all.begin = std::min(all.begin, columns_[band].begin);
      all.end = std::max(all.end, columns_[band].end);
    }
    return all;
  }

 private:
  // Cuts square blocks of zeros from both ends of each band, and returns whether there were any.
  template <class IsZero>
  bool Trim(std::vector<Span>& spans, int64_t size, IsZero is_zero) const {
    bool has_zeros = false;
    spans.reserve(size / kBand + 1);
    for (int64_t first = 0; first < size; first += kBand) {
      int64_t begin = 0, end = depth_;
      while (end - begin >= kBand && is_zero(first, begin)) begin += kBand;
      while (end - begin >= kBand && is_zero(first, end - kBand)) end -= kBand;
      has_zeros |= end - begin < depth_;
      spans.push_back({begin, end});
    }
    return has_zeros;
  }

  static bool IsZeroBlock(const Argument& tile, int64_t row, int64_t column) {
    typedef uint64_t Pairs __attribute__((vector_size(4 * kBand), aligned(4), may_alias));
    constexpr uint64_t kMagnitudes = 0x7fffffff7fffffff;
    Pairs bits = {};
    for (int64_t i = 0; i < kBand; ++i) {
      bits |= *reinterpret_cast<const Pairs*>(tile.Row<float>(row + i) + column);
    }
    return ((bits[0] | bits[1] | bits[2] | bits[3]) & kMagnitudes) == 0;
  }

  static bool IsFinite(const Argument& tile, int64_t rows, int64_t columns) {
    uint32_t largest = 0;  // of the bits after the sign
    for (int64_t row = 0; row < rows; ++row) {
      const uint32_t* words = tile.Row<uint32_t>(row);
      for (int64_t i = 0; i < columns; ++i) largest = std::max(largest, words[i] << 1);
    }
    return largest < BitCast<uint32_t>(kInfinity) << 1;
  }

  const int64_t depth_;
  std::vector<Span> rows_, columns_;
};

}  // namespace ascend
