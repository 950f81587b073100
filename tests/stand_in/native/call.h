// What every call shares: the lock, the error codes, the injected faults and the counters.
#pragma once

#include <acl/acl.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace stand_in {

using Clock = std::chrono::steady_clock;
using std::to_string;

// What a call or a queued task throws.
struct Failure {
  int code;
  std::string message;
  bool is_misuse = false;
};

// Returns a failure that no correct program meets. It is logged, in case the caller ignores it.
inline Failure Misuse(int code, const std::string& message) { return {code, message, true}; }

inline void Require(bool holds, const char* problem, int code = ACL_ERROR_INVALID_PARAM) {
  if (!holds) throw Misuse(code, problem);
}

// A fault that a test asked for. It strikes `times` times, after `after` chances have passed.
struct Injection {
  std::string action, target;
  int code, after, times, device;  // A negative `times` or `device` stands for all.
};

// What a test can set and read. See control.py for the meaning of each setting and counter.
struct Control {
  std::map<std::string, std::string> settings;
  std::vector<Injection> injections;
  int clearings = 0;  // of the injections
  std::map<std::string, int64_t> counters, calls;
};

// One lock guards all state. Calls and tasks hold it, except while they wait or compute.
std::mutex& TheLock();
Control& TheControl();

class Unlocked {
 public:
  Unlocked() { TheLock().unlock(); }
  ~Unlocked() { TheLock().lock(); }
};

std::string Setting(const std::string& name);
int64_t Number(const std::string& name);
void Count(const std::string& counter, int64_t amount = 1);

// Returns the injection that strikes this time, if one does. A call is matched by its whole name,
// and a kernel or a collective by any part of its name.
const Injection* Strike(const std::string& action, const std::string& name, int device);

// Waits for a condition, with no limit if that is negative. Returns whether it came true.
bool WaitFor(const std::function<bool()>& condition, int64_t limit_ms = -1);
void WakeWaiters();

// Logs a failure, if it is a misuse.
void Report(const std::string& where, const Failure& failure);

// Runs the body of a public function, and returns its code.
int Call(const char* name, const std::function<void()>& body);
std::string& RecentError();

// No handle is given out twice. Each is wider than 32 bits, so a binding that truncates it fails.
void* NewHandle();

// The live objects of one kind, by their opaque handles.
template <class Object>
class Handles {
 public:
  explicit Handles(const char* kind) : kind_(kind) {}

  void* Add(std::shared_ptr<Object> object) {
    void* handle = NewHandle();
    live[handle] = std::move(object);
    return handle;
  }

  std::shared_ptr<Object> Find(void* handle, int code = ACL_ERROR_RT_INVALID_HANDLE) const {
    const auto found = live.find(handle);
    if (found == live.end()) throw Misuse(code, "the " + kind_ + " is not one, or was destroyed");
    return found->second;
  }

  // Drops those that a device owns, and counts them as reclaimed.
  void Reclaim(int device) {
    for (auto each = live.begin(); each != live.end();) {
      const bool is_owned = each->second->device == device;
      Count("reclaimed", is_owned);
      each = is_owned ? live.erase(each) : std::next(each);
    }
  }

  std::map<void*, std::shared_ptr<Object>> live;

 private:
  std::string kind_;
};

}  // namespace stand_in
