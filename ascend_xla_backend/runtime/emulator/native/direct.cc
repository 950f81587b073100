// The emulator's own C interface, which runs a Program on the caller's memory without XLA.
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "launch.h"

namespace ascend {
namespace {

constexpr int64_t kWidestVectors = 512;  // bits

// Threads that wait for jobs until the process ends.
class ThreadPool {
 public:
  explicit ThreadPool(int64_t threads) {
    for (int64_t i = 0; i < threads; ++i) std::thread([this] { Serve(); }).detach();
  }

  void Start(std::function<void()> job) {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    has_job_.notify_one();
  }

 private:
  void Serve() {
    for (;;) Take()();
  }

  std::function<void()> Take() {
    std::unique_lock lock(mutex_);
    has_job_.wait(lock, [&] { return !jobs_.empty(); });
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  std::mutex mutex_;
  std::condition_variable has_job_;
  std::deque<std::function<void()>> jobs_;
};

// A Program that is decoded once for many launches.
struct LoadedProgram {
  LoadedProgram(const int64_t* words, const char* text, int64_t operands)
      : strings(text), program(Decode(words, strings)), operands(operands) {}

  const std::string strings;
  const Program program;
  const int64_t operands;  // with the constants
};

std::string Run(const LoadedProgram& loaded, std::byte* const* arrays, int64_t seed) {
  static const int64_t threads = std::thread::hardware_concurrency();
  static ThreadPool& pool = *new ThreadPool(threads - 1);  // never destroyed, as its threads wait
  const std::vector<std::byte*> operands(arrays, arrays + loaded.operands);
  std::vector<ResultArray> results;
  const auto& memories = loaded.program.memories;
  for (size_t i = loaded.operands; kWorkspace + 1 + i < memories.size(); ++i) {
    results.push_back({arrays[i], static_cast<size_t>(memories[kWorkspace + 1 + i].size)});
  }
  const Helpers helpers{threads - 1, [](auto job) { pool.Start(std::move(job)); }};
  return RunLaunch(loaded.program, operands, results, seed, kWidestVectors, helpers);
}

}  // namespace
}  // namespace ascend

#pragma GCC visibility push(default)

// Decodes a legal Program. `operands` counts its constants as one.
extern "C" void* AscendLoad(const int64_t* words, const char* strings, int64_t operands) {
  return new ascend::LoadedProgram(words, strings, operands);
}

extern "C" void AscendUnload(void* loaded) { delete static_cast<ascend::LoadedProgram*>(loaded); }

// Runs a loaded Program on its constants, operands and results. Returns a fault, or else null.
extern "C" const char* AscendLaunch(const void* loaded, std::byte* const* arrays, int64_t seed) {
  thread_local std::string fault;
  try {
    fault = ascend::Run(*static_cast<const ascend::LoadedProgram*>(loaded), arrays, seed);
  } catch (const std::exception& error) {
    fault = error.what();
  }
  return fault.empty() ? nullptr : fault.c_str();
}

#pragma GCC visibility pop
