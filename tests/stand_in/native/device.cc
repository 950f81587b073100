#include "device.h"

#include "event.h"
#include "graph.h"
#include "memory.h"
#include "stream.h"

namespace stand_in {
namespace {

enum class Stage { kNew, kInitialised, kFinalised } stage = Stage::kNew;
thread_local void* current_context = nullptr;

Device* DeviceWith(void* context) {
  for (auto& [id, device] : Devices()) {
    if (context && device.context == context) return &device;
  }
  return nullptr;
}

Device& DeviceNumbered(int64_t id) {
  if (id < 0 || id >= Number("devices")) {
    throw Failure{ACL_ERROR_RT_INVALID_DEVICEID, "there is no device " + to_string(id)};
  }
  Devices()[id].id = id;
  return Devices()[id];
}

// A program may ask whether it has a context, so having none is no misuse here.
Device& ProbeCurrentDevice() {
  Device* device = DeviceWith(current_context);
  if (!device) throw Failure{ACL_ERROR_RT_CONTEXT_NULL, "this thread has no context"};
  return *device;
}

void Reset(Device& device) {
  device.context = nullptr;
  ReclaimStreams(device);
  Events().Reclaim(device.id);
  Graphs().Reclaim(device.id);
  ReclaimMemory(device.id);
  device.fault.reset();
}

int64_t Attribute(aclrtDevAttr attribute) {
  switch (attribute) {
    case ACL_DEV_ATTR_AICORE_CORE_NUM:
    case ACL_DEV_ATTR_CUBE_CORE_NUM: return Number("cube_cores");
    case ACL_DEV_ATTR_VECTOR_CORE_NUM: return 2 * Number("cube_cores");
    case ACL_DEV_ATTR_UBUF_PER_VECTOR_CORE: return Number("ub_bytes");
    case ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE: return Number("memory_bytes");
    case ACL_DEV_ATTR_L2_CACHE_SIZE: return Number("l2_bytes");
    default: throw Misuse(ACL_ERROR_RT_PARAM_INVALID, "the stand-in lacks that attribute");
  }
}

}  // namespace

std::map<int, Device>& Devices() {
  static auto& devices = *new std::map<int, Device>;
  return devices;
}

Device& CurrentDevice() {
  Device* device = DeviceWith(current_context);
  Require(device, "this thread has no context", ACL_ERROR_RT_CONTEXT_NULL);
  return *device;
}

int CurrentDeviceOrNone() {
  const Device* device = DeviceWith(current_context);
  return device ? device->id : -1;
}

void RequireHealthy(const Device& device) {
  if (device.fault) throw Failure{device.fault->code, device.fault->message};
}

uint64_t SyncAddress(int device) { return (uint64_t{1} << 52) + 4096 * device; }

void Restart() {
  for (auto& [id, device] : Devices()) Reset(device);
  ReclaimMemory(kHost);
  stage = Stage::kNew;
}

}  // namespace stand_in

using namespace stand_in;

aclError aclInit(const char*) {
  return Call(__func__, [&] {
    if (stage != Stage::kNew) {
      throw Failure{ACL_ERROR_REPEAT_INITIALIZE, "a process may initialise ACL only once"};
    }
    stage = Stage::kInitialised;
  });
}

aclError aclFinalize() {
  return Call(__func__, [&] {
    Require(stage != Stage::kFinalised, "ACL is finalised already", ACL_ERROR_REPEAT_FINALIZE);
    for (auto& [id, device] : Devices()) Reset(device);
    stage = Stage::kFinalised;
  });
}

aclError aclrtGetVersion(int32_t* major, int32_t* minor, int32_t* patch) {
  return Call(__func__, [&] {
    Require(major && minor && patch, "a pointer is null");
    *major = ACL_MAJOR_VERSION;
    *minor = ACL_MINOR_VERSION;
    *patch = ACL_PATCH_VERSION;
  });
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  return Call(__func__, [&] {
    Require(count, "`count` is null");
    *count = Number("devices");
  });
}

const char* aclrtGetSocName() {
  thread_local std::string name;
  const int code = Call(__func__, [&] {
    DeviceNumbered(0);
    name = Setting("soc");
  });
  return code == ACL_SUCCESS ? name.c_str() : nullptr;
}

aclError aclrtGetDeviceInfo(uint32_t id, aclrtDevAttr attribute, int64_t* value) {
  return Call(__func__, [&] {
    Require(value, "`value` is null");
    DeviceNumbered(id);
    *value = Attribute(attribute);
  });
}

aclError aclrtSetDevice(int32_t id) {
  return Call(__func__, [&] {
    Require(stage == Stage::kInitialised, "ACL is not initialised", ACL_ERROR_UNINITIALIZE);
    Device& device = DeviceNumbered(id);
    if (!device.context) device.context = NewHandle();
    current_context = device.context;
  });
}

aclError aclrtGetDevice(int32_t* id) {
  return Call(__func__, [&] {
    Require(id, "`deviceId` is null");
    *id = ProbeCurrentDevice().id;
  });
}

aclError aclrtResetDevice(int32_t id) {
  return Call(__func__, [&] { Reset(DeviceNumbered(id)); });
}

aclError aclrtResetDeviceForce(int32_t id) {
  return Call(__func__, [&] { Reset(DeviceNumbered(id)); });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return Call(__func__, [&] {
    Require(context, "`context` is null");
    *context = ProbeCurrentDevice().context;
  });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return Call(__func__, [&] {
    Require(DeviceWith(context), "the context is not one, or its device was reset",
            ACL_ERROR_RT_CONTEXT_NULL);
    current_context = context;
  });
}

aclError aclrtGetHardwareSyncAddr(void** address) {
  return Call(__func__, [&] {
    Require(address, "`addr` is null");
    *address = reinterpret_cast<void*>(SyncAddress(CurrentDevice().id));
  });
}
