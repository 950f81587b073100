#include "communicator.h"

#include <cstring>

namespace stand_in {
namespace {

// The groups that some ranks have yet to join, by the handle that their root info holds.
auto& forming = *new std::map<void*, std::shared_ptr<Group>>;

void Join(Group& group, uint32_t size, uint32_t rank, int device) {
  Require(rank < size, "the rank is not less than the number of ranks", HCCL_E_PARA);
  if (group.size == 0) group.size = size;
  Require(group.size == size, "the ranks disagree on how many they are", HCCL_E_PARA);
  for (const auto& [other_rank, other_device] : group.devices) {
    Require(other_rank != rank, "that rank has joined already", HCCL_E_PARA);
    Require(other_device != device, "two ranks are on one device", HCCL_E_PARA);
  }
  group.devices[rank] = device;
  WakeWaiters();
}

void* NewCommunicator(const Device& device, uint32_t rank, std::shared_ptr<Group> group) {
  const Communicator communicator{device.id, device.context, rank, std::move(group)};
  return Communicators().Add(std::make_shared<Communicator>(communicator));
}

}  // namespace

// HCCL has codes of its own, and one of them for any failure of the runtime under it.
HcclResult CallHccl(const char* name, const std::function<void()>& body) {
  const int code = Call(name, body);
  return code < HCCL_E_RESERVED ? static_cast<HcclResult>(code) : HCCL_E_RUNTIME;
}

}  // namespace stand_in

using namespace stand_in;

HcclResult HcclGetRootInfo(HcclRootInfo* info) {
  return CallHccl(__func__, [&] {
    Require(info, "`rootInfo` is null", HCCL_E_PTR);
    CurrentDevice();
    void* const handle = NewHandle();
    forming[handle] = std::make_shared<Group>();
    // The handle is at the end, after zeros, so that a caller must pass on every byte.
    std::memset(info, 0, sizeof *info);
    std::memcpy(std::end(info->internal) - sizeof handle, &handle, sizeof handle);
  });
}

HcclResult HcclCommInitRootInfo(uint32_t size, const HcclRootInfo* info, uint32_t rank,
                                HcclComm* communicator) {
  return CallHccl(__func__, [&] {
    Require(info && communicator, "a pointer is null", HCCL_E_PTR);
    const Device& device = CurrentDevice();
    void* handle;
    std::memcpy(&handle, std::end(info->internal) - sizeof handle, sizeof handle);
    Require(forming.count(handle), "the root info is not one, or has been used", HCCL_E_PARA);
    const auto group = forming[handle];
    Join(*group, size, rank, device.id);
    if (!WaitFor([&] { return group->devices.size() == size; }, Number("hccl_timeout_ms"))) {
      throw Failure{HCCL_E_TIMEOUT, "not every rank joined in time"};
    }
    forming.erase(handle);
    *communicator = NewCommunicator(device, rank, group);
  });
}

HcclResult HcclCommInitAll(uint32_t size, int32_t* devices, HcclComm* communicators) {
  return CallHccl(__func__, [&] {
    Require(devices && communicators, "a pointer is null", HCCL_E_PTR);
    const auto group = std::make_shared<Group>();
    for (uint32_t rank = 0; rank < size; ++rank) {
      Require(Devices()[devices[rank]].context, "a device has not been set", HCCL_E_PARA);
      Join(*group, size, rank, devices[rank]);
    }
    for (uint32_t rank = 0; rank < size; ++rank) {
      communicators[rank] = NewCommunicator(Devices()[devices[rank]], rank, group);
    }
  });
}

HcclResult HcclCommDestroy(HcclComm handle) {
  return CallHccl(__func__, [&] {
    const auto communicator = Communicators().Find(handle, HCCL_E_PTR);
    Communicators().live.erase(handle);
    Require(communicator->context == Devices()[communicator->device].context,
            "the communicator's device was reset before it was destroyed", HCCL_E_RUNTIME);
  });
}

const char* HcclGetErrorString(HcclResult code) {
  thread_local std::string text;
  text = "the stand-in's HCCL error " + to_string(code);
  return text.c_str();
}
