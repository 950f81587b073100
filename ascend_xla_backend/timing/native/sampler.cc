#include "sampler.h"

#include <cmath>
#include <numeric>

namespace ascend::timing {
namespace {

constexpr double kFair = 0.05;  // the share of a sample's work that may be on the wrong statements
constexpr int kLongestSample = 4;  // times `sample_events`. It is taken, fair or not
constexpr int kDryBudget =
    2;  // times `sample_events`, in statements, after which no group is begun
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
  const bool is_first_try = totals_.empty();
  const bool is_last_try = next_try_ >= kLongestSample * shared_.run.sample_events;
  next_try_ *= 2;
  if (is_first_try) CountWork();
  double cycles = now, all_work = 0, all_done = 0;
  for (Total& total : totals_) {
    double done = 0;
    for (int role = 0; role < kCoresInGroup; ++role) {
      done += cores[total.group * kCoresInGroup + role].progress();
    }
    if (done > total.done) {
      const double pace = (now - last_try_) / (done - total.done);
      cycles = std::max(cycles, now + (total.work - done) * pace);
    }
    total.done = done;
    all_work += total.work;
    all_done += done;
  }
  last_try_ = now;
  // The first stretch runs with L2 cold, and near the end it is cheap to finish.
  if (is_first_try || all_work < 2 * all_done) return std::nullopt;
  if (!is_last_try && Unfairness() > kFair) return std::nullopt;
  return Estimate{cycles, all_work / all_done};
}

// Counts the first group and the last, and then more from both ends for as long as that is cheap.
void Sampler::CountWork() {
  const int groups = shared_.program.groups;
  const int64_t limit = kDryLimit * shared_.run.max_events;
  int64_t budget = limit;
  work_.assign(shared_.weights.size(), 0);
  for (int number = 0; number < groups; ++number) {
    if (number >= 2 && limit - budget > kDryBudget * shared_.run.sample_events) break;
    const int group = number % 2 ? groups - 1 - number / 2 : number / 2;
    std::vector<int64_t> counts(work_.size());
    for (int role = 0; role < kCoresInGroup; ++role) {
      Core(shared_, group * kCoresInGroup + role, nullptr).DryRun(counts, budget);
    }
    totals_.push_back({group, 0, 0});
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
