#include "interrupt.h"

#include <signal.h>

#include <mutex>

namespace ascend {
namespace {

constexpr std::chrono::seconds kGracePeriod{1};

std::atomic<unsigned> signals = 0;
std::mutex mutex;
int watches = 0;
struct sigaction chained;  // the process's own handler

void CountAndPassOn(int number, siginfo_t* info, void* context) {
  ++signals;
  if (chained.sa_flags & SA_SIGINFO) {
    chained.sa_sigaction(number, info, context);
  } else {
    chained.sa_handler(number);
  }
}

struct sigaction CurrentAction() {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  return action;
}

bool IsOurs(const struct sigaction& action) { return action.sa_sigaction == CountAndPassOn; }

}  // namespace

InterruptWatch::InterruptWatch() : signals_at_start_(signals) {
  const std::lock_guard lock(mutex);
  if (watches++) return;
  struct sigaction action = CurrentAction();
  // The default action ends the process unaided, and an ignored signal must stay ignored.
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN || IsOurs(action)) return;
  chained = action;
  action.sa_sigaction = CountAndPassOn;
  action.sa_flags |= SA_SIGINFO;
  sigaction(SIGINT, &action, nullptr);
}

InterruptWatch::~InterruptWatch() {
  const std::lock_guard lock(mutex);
  // A handler that the process has installed in the meantime stays.
  if (--watches == 0 && IsOurs(CurrentAction())) sigaction(SIGINT, &chained, nullptr);
}

bool InterruptWatch::ShouldStop() {
  if (signals == signals_at_start_) return false;
  const Clock::time_point now = Clock::now();
  if (deadline_.load() == kNever) deadline_ = now + kGracePeriod;
  return now >= deadline_.load();
}

}  // namespace ascend
