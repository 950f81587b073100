// The devices, and each thread's current one.
#pragma once

#include <optional>

#include "call.h"

namespace stand_in {

struct Device {
  int id = 0;
  void* context = nullptr;  // It is null until the device is set, and after it is reset.
  void* default_stream = nullptr;
  std::optional<Failure> fault;  // It stays until the device is reset.
  double time_us = 0;
  double host_time_us = 0;  // On the same clock: when the host last queued work or ended a wait.
};

std::map<int, Device>& Devices();

// Returns this thread's device, or fails as a call without a context does.
Device& CurrentDevice();
int CurrentDeviceOrNone();

// Fails with the device's fault, if it has one.
void RequireHealthy(const Device& device);

// What `aclrtGetHardwareSyncAddr` gives on a device.
uint64_t SyncAddress(int device);

// Resets every device, and forgets `aclInit`, as if the process were new.
void Restart();

}  // namespace stand_in
