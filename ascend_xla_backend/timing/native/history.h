// Times that remember what they waited for, so that the critical path can be walked backwards.
#pragma once

#include <algorithm>
#include <vector>

#include "run.h"

namespace ascend::timing {

struct Moment {
  double time = 0;
  int64_t step = -1;  // the one that ended then
};

inline Moment Later(Moment a, Moment b) { return b.time > a.time ? b : a; }

// Numbers every step, and keeps only the `window` steps up to number `last`. A run always numbers
// them alike, so an earlier window can be had by running again.
class History {
 public:
  History() = default;
  History(int64_t last, int64_t window)
      : first_(std::max<int64_t>(0, last + 1 - window)), steps_(last + 1 - first_) {}

  Moment After(Moment from, double cycles, int statement, Cause cause) {
    if (cycles <= 0) return from;
    if (uint64_t(count_ - first_) < steps_.size()) {
      steps_[count_ - first_] = {from.step, cycles, statement, cause};
    }
    return {from.time + cycles, count_++};
  }

  bool IsFull() const { return !steps_.empty() && count_ >= first_ + int64_t(steps_.size()); }

  // Adds the chain that ends with the last step to `path`. Returns the step where it leaves off.
  int64_t Attribute(double* path) const {
    int64_t number = first_ + steps_.size() - 1;
    while (number >= first_) {
      const Step& step = steps_[number - first_];
      path[step.statement * kCauses + int(step.cause)] += step.cycles;
      number = step.previous;
    }
    return number;
  }

 private:
  struct Step {
    int64_t previous;
    double cycles;
    int32_t statement;
    Cause cause;
  };

  int64_t count_ = 0, first_ = 0;
  std::vector<Step> steps_;
};

}  // namespace ascend::timing
