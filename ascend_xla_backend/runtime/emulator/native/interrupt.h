// Lets Ctrl-C end a launch. Python runs its own handler only once the launch has returned.
#pragma once

#include <atomic>
#include <chrono>

namespace ascend {

// While one of these exists, each SIGINT is counted, and then passed to the process's own handler.
class InterruptWatch {
 public:
  InterruptWatch();
  ~InterruptWatch();

  // Whether a signal came over a second ago. The delay lets an ordinary launch finish, since the
  // process may be a server that answers its open requests before it exits.
  bool ShouldStop();

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  const unsigned signals_at_start_;
  std::atomic<Clock::time_point> deadline_{kNever};
};

}  // namespace ascend
