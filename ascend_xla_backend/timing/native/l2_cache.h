// Which lines the L2 cache holds. It is fully associative, and evicts by the clock algorithm,
// which comes close to least recently used.
#pragma once

#include <stddef.h>

#include <cstdint>
#include <vector>

namespace ascend::timing {

inline constexpr int64_t kLineBytes = 512;

class L2Cache {
 public:
  struct Line {
    uint64_t number;
    uint64_t readers = 0;  // a bit for each core that has read it since `since`
    double since = 0;
    int32_t next = kNone;  // in its bucket
    bool used = true;
    bool written = false;
    bool owes_write = false;  // whether HBM is charged for it when it is evicted
  };
  struct Lookup {
    Line* line;
    bool hit, wrote_back;
  };

  explicit L2Cache(int64_t bytes) : capacity_(bytes / kLineBytes) {
    size_t buckets = 1;
    while (buckets < capacity_ && buckets < kMaxBuckets) buckets *= 2;
    buckets_.assign(buckets, kNone);
    lines_.reserve(buckets);
  }

  bool Exists() const { return capacity_ > 0; }

  // The time at which the current launch began. Lines keep their times by this clock.
  double epoch = 0;

  // Drops the lines from `first` up to `end`, unwritten, since their bytes in HBM were replaced.
  void Invalidate(uint64_t first, uint64_t end) {
    for (size_t slot = 0; slot < lines_.size(); ++slot) {
      if (lines_[slot].number < first || lines_[slot].number >= end) continue;
      Unlink(slot);
      lines_[slot] = {kNoLine, 0, 0, kNone, false};
    }
  }

  // Finds a line, or makes room for it.
  Lookup Touch(uint64_t number) {
    int32_t& bucket = Bucket(number);
    for (int32_t slot = bucket; slot != kNone; slot = lines_[slot].next) {
      if (lines_[slot].number != number) continue;
      lines_[slot].used = true;
      return {&lines_[slot], true, false};
    }
    const bool full = lines_.size() == capacity_;
    const int32_t slot = full ? Evict() : lines_.size();
    if (!full) lines_.emplace_back();
    const bool wrote_back = lines_[slot].owes_write;
    lines_[slot] = {number, 0, 0, bucket};
    bucket = slot;
    return {&lines_[slot], false, wrote_back};
  }

 private:
  static constexpr int32_t kNone = -1;
  static constexpr uint64_t kNoLine = ~uint64_t{0};
  static constexpr size_t kMaxBuckets = 1 << 22;

  // Neighbouring lines get neighbouring buckets, which is kind to the host's own cache.
  int32_t& Bucket(uint64_t number) {
    const uint64_t scattered = (number >> 6) * 0x9e3779b97f4a7c15 >> 32;
    return buckets_[(number + scattered) & (buckets_.size() - 1)];
  }

  int32_t Evict() {
    auto advance = [&] { hand_ = hand_ + 1 == capacity_ ? 0 : hand_ + 1; };
    for (; lines_[hand_].used; advance()) lines_[hand_].used = false;
    const int32_t slot = hand_;
    advance();
    if (lines_[slot].number != kNoLine) Unlink(slot);
    return slot;
  }

  void Unlink(int32_t slot) {
    int32_t* link = &Bucket(lines_[slot].number);
    while (*link != slot) link = &lines_[*link].next;
    *link = lines_[slot].next;
  }

  const size_t capacity_;
  size_t hand_ = 0;
  std::vector<Line> lines_;
  std::vector<int32_t> buckets_;
};

}  // namespace ascend::timing
