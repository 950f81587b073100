#include "call.h"

#include <fstream>

#include "device.h"

namespace stand_in {
namespace {

// Streams' threads outlive `main`, so nothing that they use is ever destroyed.
std::condition_variable_any& changed = *new std::condition_variable_any;

bool Matches(const Injection& injection, const std::string& name, int device) {
  if (injection.device >= 0 && injection.device != device) return false;
  if (injection.action == "fail" || injection.action == "stall") return name == injection.target;
  return name.find(injection.target) != std::string::npos;
}

}  // namespace

std::mutex& TheLock() {
  static std::mutex& lock = *new std::mutex;
  return lock;
}

Control& TheControl() {
  static Control& control = *new Control;
  return control;
}

std::string Setting(const std::string& name) { return TheControl().settings[name]; }

int64_t Number(const std::string& name) { return std::atoll(Setting(name).c_str()); }

void Count(const std::string& counter, int64_t amount) { TheControl().counters[counter] += amount; }

const Injection* Strike(const std::string& action, const std::string& name, int device) {
  for (Injection& injection : TheControl().injections) {
    if (injection.action != action || !Matches(injection, name, device)) continue;
    if (injection.after > 0) {
      --injection.after;
    } else if (injection.times != 0) {
      injection.times -= injection.times > 0;
      Count("faults_injected");
      return &injection;
    }
  }
  return nullptr;
}

bool WaitFor(const std::function<bool()>& condition, int64_t limit_ms) {
  if (limit_ms >= 0) {
    return changed.wait_for(TheLock(), std::chrono::milliseconds(limit_ms), condition);
  }
  changed.wait(TheLock(), condition);
  return true;
}

void WakeWaiters() { changed.notify_all(); }

void Report(const std::string& where, const Failure& failure) {
  if (!failure.is_misuse) return;
  std::ofstream(Setting("folder") + "/misuses", std::ios::app)
      << where + ": " + failure.message + "\n";
}

std::string& RecentError() {
  thread_local std::string message;
  return message;
}

int Call(const char* name, const std::function<void()>& body) {
  const std::lock_guard lock(TheLock());
  ++TheControl().calls[name];
  if (Strike("stall", name, CurrentDeviceOrNone())) {
    const int clearings = TheControl().clearings;
    WaitFor([&] { return TheControl().clearings != clearings; });
  }
  try {
    if (const Injection* injection = Strike("fail", name, CurrentDeviceOrNone())) {
      throw Failure{injection->code, "the test injected this failure"};
    }
    body();
    return ACL_SUCCESS;
  } catch (const Failure& failure) {
    Report(name, failure);
    RecentError() = std::string(name) + ": " + failure.message;
    return failure.code;
  }
}

void* NewHandle() {
  static uintptr_t last = uintptr_t{1} << 53;
  last += 64;
  return reinterpret_cast<void*>(last);
}

}  // namespace stand_in

const char* aclGetRecentErrMsg() {
  // Reading the message clears it.
  thread_local std::string taken;
  taken = stand_in::RecentError();
  stand_in::RecentError().clear();
  return taken.empty() ? nullptr : taken.c_str();
}
