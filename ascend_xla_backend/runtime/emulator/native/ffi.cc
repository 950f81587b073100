// The emulator as an XLA custom call. Core groups are shared out over XLA's thread pool.
#include "xla/ffi/api/ffi.h"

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

namespace ffi = xla::ffi;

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

  // Returns the fault of the lowest group that had one, after `tag`.
  ffi::Error Wait(std::string_view tag) {
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, [&] { return finished_ == groups_; });
    return faults_.empty()
               ? ffi::Error::Success()
               : ffi::Error::InvalidArgument(std::string(tag) + faults_.begin()->second);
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

std::mutex counts_mutex;
std::map<std::pair<std::string, std::string>, int64_t> launch_counts;  // by kernel and chip

ffi::Error Emulate(ffi::ThreadPool pool, ffi::BufferR0<ffi::S32> seed, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, ffi::Span<const int64_t> words,
                   std::string_view strings, std::string_view fault_tag, int64_t vector_bits) try {
  const Program program = Decode(words.begin(), strings);
  InterruptWatch interrupt;
  Launch launch{program, {}, ChooseExecutor(vector_bits), *seed.typed_data(), interrupt};
  auto add = [&](const ffi::AnyBuffer& array) {
    launch.arrays.push_back(static_cast<std::byte*>(array.untyped_data()));
  };
  for (size_t i = 0; i < operands.size(); ++i) add(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    const bool aliased =
        std::count(launch.arrays.begin(), launch.arrays.end(), result.untyped_data());
    if (launch.shuffled() && !aliased)
      std::memset(result.untyped_data(), 0xff, result.size_bytes());
    add(result);
  }
  {
    const std::lock_guard lock(counts_mutex);
    ++launch_counts[{std::string(program.name), std::string(program.chip)}];
  }

  auto queue = std::make_shared<GroupQueue>(launch);
  // Atomic additions are made in the order of the groups, so that a sum of floats is repeatable.
  const bool is_serial = launch.shuffled() || HasAtomic(program.cube) || HasAtomic(program.vector);
  const int64_t threads = is_serial ? 1 : std::min<int64_t>(pool.num_threads(), program.groups);
  for (int64_t helper = 1; helper < threads; ++helper) pool.Schedule([queue] { queue->Work(); });
  queue->Work();
  return queue->Wait(fault_tag);
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

}  // namespace
}  // namespace ascend

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(AscendEmulate, ascend::Emulate,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::BufferR0<xla::ffi::S32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<xla::ffi::Span<const int64_t>>("words")
                                  .Attr<std::string_view>("strings")
                                  .Attr<std::string_view>("fault_tag")
                                  .Attr<int64_t>("vector_bits"));

// Returns three lines for each Program that has run: its name, its chip and its count of launches.
extern "C" const char* AscendLaunchCounts() {
  thread_local std::string text;
  text.clear();
  const std::lock_guard lock(ascend::counts_mutex);
  for (auto& [key, count] : ascend::launch_counts) {
    text += key.first + "\n" + key.second + "\n" + std::to_string(count) + "\n";
  }
  return text.c_str();
}

extern "C" const char* AscendSourceDigest() { return ASCEND_SOURCE_DIGEST; }

#pragma GCC visibility pop
