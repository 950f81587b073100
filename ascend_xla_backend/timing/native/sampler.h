// Extrapolates a long launch from its start.
//
// A dry run of the scalar code counts how often each statement runs in all, which is far quicker
// than timing it. Once the statements that have been timed are a fair sample of those, each group
// is taken to go on at the pace that it has kept over the second half of them.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "timed_core.h"

namespace ascend::timing {

// Returns roughly the cycles that each statement takes on its own.
std::vector<double> WeighStatements(const Program& program, const Run& run);

class Sampler {
 public:
  struct Estimate {
    double cycles;  // of the whole launch
    double scale;   // its work, over the work that has been simulated
  };

  explicit Sampler(Shared& shared) : shared_(shared), next_try_(shared.run.sample_events) {}

  // Returns an estimate, if the run up to `now` is enough for one.
  std::optional<Estimate> Extrapolate(const std::deque<Core>& cores, double now) {
    return next_try_ && shared_.events >= next_try_ ? Try(cores, now) : std::nullopt;
  }

 private:
  struct Total {
    int group;
    double work, done;  // the latter at the last try
  };

  std::optional<Estimate> Try(const std::deque<Core>& cores, double now);
  void CountWork();
  double Unfairness() const;

  Shared& shared_;
  int64_t next_try_;           // in events
  double last_try_ = 0;        // in cycles
  std::vector<Total> totals_;  // of the groups that were counted
  std::vector<double> work_;   // by statement, in those groups
};

}  // namespace ascend::timing
