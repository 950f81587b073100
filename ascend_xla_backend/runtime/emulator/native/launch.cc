#include "launch.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "group.h"

namespace ascend {
namespace {

// The caller takes groups too, and waits only for those that have been started. So a busy pool
// slows a launch down but cannot hang it.
class GroupQueue {
 public:
  explicit GroupQueue(const Launch& launch) : launch_(launch), groups_(launch.program.groups) {}

  void Work() {
    for (int group; (group = next_++) < groups_;) {
      std::string fault;
      try {
        RunGroup(launch_, group);
      } catch (const std::exception& error) {
        fault = error.what();
      }
      const std::lock_guard lock(mutex_);
      if (!fault.empty()) faults_[group] = fault;
      if (++finished_ == groups_) all_finished_.notify_one();
    }
  }

  // Returns the fault of the lowest group that had one.
  std::string Wait() {
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, [&] { return finished_ == groups_; });
    return faults_.empty() ? "" : faults_.begin()->second;
  }

 private:
  const Launch& launch_;  // valid while any group is unfinished
  const int groups_;
  std::atomic<int> next_ = 0;
  std::mutex mutex_;
  std::condition_variable all_finished_;
  int finished_ = 0;
  std::map<int, std::string> faults_;
};

bool HasAtomic(const std::vector<Statement>& stream) {
  return std::any_of(stream.begin(), stream.end(), [](auto& each) { return each.is_atomic; });
}

}  // namespace

std::string RunLaunch(const Program& program, const std::vector<std::byte*>& operands,
                      const std::vector<ResultArray>& results, int64_t seed, int64_t vector_bits,
                      const Helpers& helpers) {
  InterruptWatch interrupt;
  Launch launch{program, operands, ChooseExecutor(vector_bits), seed, interrupt};
  for (const ResultArray& result : results) {
    const bool aliased = std::count(launch.arrays.begin(), launch.arrays.end(), result.data);
    if (launch.shuffled() && !aliased) std::memset(result.data, 0xff, result.bytes);
    launch.arrays.push_back(result.data);
  }

  auto queue = std::make_shared<GroupQueue>(launch);
  // Atomic additions are made in the order of the groups, so that a sum of floats is repeatable.
  const bool is_serial = launch.shuffled() || HasAtomic(program.cube) || HasAtomic(program.vector);
  const int64_t wanted = is_serial ? 0 : std::min<int64_t>(helpers.count, program.groups - 1);
  for (int64_t helper = 0; helper < wanted; ++helper) helpers.start([queue] { queue->Work(); });
  queue->Work();
  return queue->Wait();
}

}  // namespace ascend

#pragma GCC visibility push(default)

extern "C" const char* AscendSourceDigest() { return ASCEND_SOURCE_DIGEST; }

#pragma GCC visibility pop
