#include "sampler.h"

#include <cmath>
#include <numeric>

namespace ascend::timing {
namespace {

constexpr double kFair = 0.05;  // the share of a sample's work that may be on the wrong statements
constexpr int kLongestSample = 16;  // times the shortest. It is taken, fair or not
// A dry run is about this many times quicker than a timed one.
constexpr int kDrySpeed = 8;
constexpr int kDryLimit = 25;  // times the limit on events

}  // namespace

std::vector<double> WeighStatements(const Program& program, const Run& run) {
  std::vector<double> weights;
  for (const auto* stream : {&program.cube, &program.vector}) {
    for (const Statement& statement : *stream) {
      const Cost& cost = run.costs[weights.size()];
      weights.push_back(cost.issue + cost.work);
      if (!cost.rate) continue;
      const Operand& window = statement.operands[statement.opcode == Opcode::kTload];
      weights.back() += double(window.rows) * window.columns * SizeOf(window.dtype) / cost.rate;
    }
  }
  return weights;
}

std::optional<Sampler::Estimate> Sampler::Try(const std::deque<Core>& cores, double now) {
  if (totals_.empty()) CountWork();
  const bool is_last_try = next_try_ >= kLongestSample * shared_.run.sample_events;
  next_try_ *= 2;
  if (!is_last_try && Unfairness() > kFair) return std::nullopt;
  double cycles = now, all_work = 0, all_done = 0;
  for (const auto [group, work] : totals_) {
    double done = 0;
    for (int role = 0; role < kCoresInGroup; ++role) {
      done += cores[group * kCoresInGroup + role].progress();
    }
    if (done) cycles = std::max(cycles, now * work / done);
    all_work += work;
    all_done += done;
  }
  // Near the end, it is cheap to finish, and the queues that have yet to drain would matter.
  if (all_work < 2 * all_done) return std::nullopt;
  return Estimate{cycles, all_work / all_done};
}

// Counts the first group and the last, and then more from both ends for as long as that is cheap.
void Sampler::CountWork() {
  const int groups = shared_.program.groups;
  const int64_t limit = kDryLimit * shared_.run.max_events;
  int64_t budget = limit;
  work_.assign(shared_.weights.size(), 0);
  for (int number = 0; number < groups; ++number) {
    if (number >= 2 && limit - budget > kDrySpeed * shared_.run.sample_events) break;
    const int group = number % 2 ? groups - 1 - number / 2 : number / 2;
    std::vector<int64_t> counts(work_.size());
    for (int role = 0; role < kCoresInGroup; ++role) {
      Core(shared_, group * kCoresInGroup + role, nullptr).DryRun(counts, budget);
    }
    totals_.push_back({group, 0});
    for (size_t statement = 0; statement < counts.size(); ++statement) {
      const double work = counts[statement] * shared_.weights[statement];
      work_[statement] += work;
      totals_.back().work += work;
    }
  }
}

// Returns the total variation distance between the sample's work by statement, and the whole's.
double Sampler::Unfairness() const {
  const std::vector<double>& weights = shared_.weights;
  const int64_t* counts = shared_.run.counts;
  const double sampled = std::inner_product(weights.begin(), weights.end(), counts, 0.0);
  const double whole = std::accumulate(work_.begin(), work_.end(), 0.0);
  double distance = 0;
  for (size_t statement = 0; statement < weights.size(); ++statement) {
    distance +=
        std::abs(counts[statement] * weights[statement] / sampled - work_[statement] / whole);
  }
  return distance / 2;
}

}  // namespace ascend::timing
