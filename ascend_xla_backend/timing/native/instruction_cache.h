// Which lines of its code a core holds. The oldest line makes way for a new one.
#pragma once

#include <cstdint>
#include <vector>

namespace ascend::timing {

class InstructionCache {
 public:
  static constexpr int64_t kLineBytes = 128;

  InstructionCache(int64_t capacity_bytes, int64_t code_bytes)
      : capacity_(capacity_bytes / kLineBytes), held_until_(code_bytes / kLineBytes + 1, 0) {}

  // Brings in the code from `start` up to `end`, and returns how many of its lines were missing.
  int64_t Fetch(int64_t start, int64_t end) {
    if (start == end) return 0;
    const int64_t before = fetches_;
    for (int64_t line = start / kLineBytes; line * kLineBytes < end; ++line) {
      if (held_until_[line] <= fetches_) held_until_[line] = ++fetches_ + capacity_;
    }
    return fetches_ - before;
  }

 private:
  const int64_t capacity_;
  int64_t fetches_ = 0;
  std::vector<int64_t> held_until_;  // by line: the count of fetches at which it is evicted
};

}  // namespace ascend::timing
