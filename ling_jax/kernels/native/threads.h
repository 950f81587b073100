// Shares tasks out over XLA's thread pool, and keeps scratch memory between calls.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ling {

namespace ffi = xla::ffi;

// Its tasks start only when all those of the phases before it have ended.
struct Phase {
  int64_t tasks;
  std::function<void(int64_t)> run;
};

// The caller takes tasks too, and nobody waits for one that has not been taken. So a busy pool
// slows a call down, but cannot hang it. Waits spin, since a call lasts about as long as waking a
// thread. For the same reason, a helper that has finished lingers, and joins the next call.
class Team {
 public:
  // `work` is about the multiplications in all, by which to judge how many threads are worth it.
  static ffi::Error Run(ffi::ThreadPool& pool, int64_t work, std::vector<Phase> phases) {
    const auto team = std::make_shared<Team>(std::move(phases));
    const int64_t threads = std::min({pool.num_threads(), team->tasks_, work / kWorkForAThread});
    if (threads > 1) {
      std::atomic_store(&latest_, team);
      ++offers_;
      for (int64_t helper = 1 + helpers_; helper < threads; ++helper) {
        ++helpers_;
        pool.Schedule([] { Help(); });
      }
    }
    team->Work();
    team->Await(team->tasks_);
    if (!team->lacks_memory_) return ffi::Error::Success();
    return {ffi::ErrorCode::kResourceExhausted, "out of memory in a CPU kernel"};
  }

  explicit Team(std::vector<Phase> phases) : phases_(std::move(phases)) {
    for (const Phase& phase : phases_) tasks_ += phase.tasks;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int64_t kWorkForAThread = 100'000;
  // Long enough to span XLA's work between two calls of a decode step.
  static constexpr std::chrono::microseconds kLinger{50};

  // Works on the latest team, until none has been offered for a while.
  static void Help() {
    for (int64_t seen = -1; seen != offers_;) {
      seen = offers_;
      std::atomic_load(&latest_)->Work();
      const Clock::time_point deadline = Clock::now() + kLinger;
      while (offers_ == seen && Clock::now() < deadline) std::this_thread::yield();
    }
    --helpers_;
  }

  void Work() {
    size_t phase = 0;
    for (int64_t first = 0, task; (task = next_++) < tasks_; ++finished_) {
      for (; task >= first + phases_[phase].tasks; ++phase) first += phases_[phase].tasks;
      Await(first);
      try {
        phases_[phase].run(task - first);
      } catch (const std::bad_alloc&) {
        lacks_memory_ = true;
      }
    }
  }

  void Await(int64_t tasks) const {
    for (int spins = 0; finished_ < tasks; ++spins) {
      if (spins > 20'000) std::this_thread::yield();
    }
  }

  static inline std::shared_ptr<Team> latest_;
  alignas(64) static inline std::atomic<int64_t> offers_ = 0;
  alignas(64) static inline std::atomic<int64_t> helpers_ = 0;  // scheduled, working or lingering

  const std::vector<Phase> phases_;  // they may use the caller's data while any is unfinished
  int64_t tasks_ = 0;
  alignas(64) std::atomic<int64_t> next_ = 0;
  alignas(64) std::atomic<int64_t> finished_ = 0;
  std::atomic<bool> lacks_memory_ = false;
};

// Memory of the calling thread's own, aligned to a cache line. Fresh pages would cost a fault each.
enum class Use { kCall, kTask };
template <Use>
float* Scratch(int64_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  if (int64_t(lines.size()) * 16 <= floats) lines = std::vector<Line>(floats / 16 + 1);
  return lines[0].values;
}

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Padding is zeros all through the model, so a product can leave out the rows of it at the end.
// This gives the number of those before.
inline int64_t RowsInUse(const float* x, int64_t rows, int64_t width) {
  auto is_zero = [](float value) { return value == 0; };
  while (rows && std::all_of(x + (rows - 1) * width, x + rows * width, is_zero)) --rows;
  return rows;
}

// A handler that reports running out of memory, since no exception may reach XLA.
template <auto kHandler>
constexpr auto kGuarded = [](auto&&... arguments) -> ffi::Error {
  try {
    return kHandler(arguments...);
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "out of memory in a CPU kernel"};
  }
};

}  // namespace ling
