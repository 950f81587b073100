// One call of a function. The generated code in functions.h queues its steps through this.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "ascend_library.h"
#include "cann.h"

#ifdef WITH_C2C_ADDRESS  // for a CANN that is too old to have aclrtGetHardwareSyncAddr
extern "C" int rtGetC2cCtrlAddr(uint64_t* address, uint32_t* bytes);
#endif

// Launches one kernel. `flags` is where the cores of a group signal to each other.
using Launcher = void(void* stream, uint64_t flags, uint8_t* const* arrays);

// Once a call to CANN has failed, the steps that follow do nothing.
#define ATTEMPT(function, ...) (status == 0 && note(function(__VA_ARGS__), #function))

namespace {

class Run {
 public:
  explicit Run(const AscendCall& call)
      : array(reinterpret_cast<uint8_t* const*>(call.arrays)),
        constants(static_cast<uint8_t*>(const_cast<void*>(call.constants))),
        workspace(static_cast<uint8_t*>(call.workspace)),
        rank(call.rank),
        call_(call) {
#ifdef WITH_C2C_ADDRESS
    uint32_t bytes = 0;
    ATTEMPT(rtGetC2cCtrlAddr, &flags_, &bytes);
#else
    void* address = nullptr;
    ATTEMPT(aclrtGetHardwareSyncAddr, &address);
    flags_ = reinterpret_cast<uintptr_t>(address);
#endif
  }

  void launch(Launcher* launcher, std::initializer_list<uint8_t*> arrays) {
    if (status == 0) launcher(call_.stream, flags_, arrays.begin());
  }

  void copy(uint8_t* from, uint8_t* to, uint64_t bytes) {
    ATTEMPT(aclrtMemcpyAsync, to, bytes, from, bytes, ACL_MEMCPY_DEVICE_TO_DEVICE, call_.stream);
  }

  void clear(uint8_t* place, uint64_t bytes) {
    ATTEMPT(aclrtMemsetAsync, place, bytes, 0, bytes, call_.stream);
  }

  // Waits for the stream, and returns an integer that it has computed.
  template <class Integer>
  Integer read(const uint8_t* place) {
    Integer value = 0;
    ATTEMPT(aclrtSynchronizeStreamWithTimeout, call_.stream, call_.timeout_ms);
    ATTEMPT(aclrtMemcpy, &value, sizeof value, place, sizeof value, ACL_MEMCPY_DEVICE_TO_HOST);
    return status == 0 ? value : 0;
  }

#ifdef WITH_COLLECTIVES
  // Each takes the number of one of the library's groupings. A count is that of the smaller array.
  void all_reduce(int grouping, uint8_t* from, uint8_t* to, uint64_t count, HcclDataType type,
                  HcclReduceOp how) {
    ATTEMPT(HcclAllReduce, from, to, count, type, how, communicator(grouping), call_.stream);
  }

  void reduce_scatter(int grouping, uint8_t* from, uint8_t* to, uint64_t count, HcclDataType type,
                      HcclReduceOp how) {
    ATTEMPT(HcclReduceScatter, from, to, count, type, how, communicator(grouping), call_.stream);
  }

  void all_gather(int grouping, uint8_t* from, uint8_t* to, uint64_t count, HcclDataType type) {
    ATTEMPT(HcclAllGather, from, to, count, type, communicator(grouping), call_.stream);
  }

  // The count is what goes to each member.
  void all_to_all(int grouping, uint8_t* from, uint8_t* to, uint64_t count, HcclDataType type) {
    ATTEMPT(HcclAlltoAll, from, count, type, to, count, type, communicator(grouping), call_.stream);
  }

  void send(int grouping, uint32_t peer, uint8_t* from, uint64_t count, HcclDataType type) {
    ATTEMPT(HcclSend, from, count, type, peer, communicator(grouping), call_.stream);
  }

  void receive(int grouping, uint32_t peer, uint8_t* to, uint64_t count, HcclDataType type) {
    ATTEMPT(HcclRecv, to, count, type, peer, communicator(grouping), call_.stream);
  }
#endif

  uint8_t* const* const array;
  uint8_t* const constants;
  uint8_t* const workspace;
  const uint32_t rank;
  int status = 0;
  const char* failed_call = "";

 private:
  bool note(int code, const char* function) {
    status = code;
    if (code != 0) failed_call = function;
    return code == 0;
  }

  void* communicator(int grouping) const { return call_.communicators[grouping]; }

  const AscendCall& call_;
  uint64_t flags_ = 0;
};

using Steps = void(Run& run);  // queues all of one function

}  // namespace

#undef ATTEMPT
