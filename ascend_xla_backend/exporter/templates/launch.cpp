// Runs the kernel on device 0, through CANN.
#include <acl/acl.h>
#include <runtime/rt_ffts.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "arguments.h"
#include "host.h"
#include "kernel.h"

namespace {

void check(int status, const char* call) {
  if (status) throw std::runtime_error(std::string(call) + " gave " + std::to_string(status));
}

template <size_t... I>
void launch(aclrtStream stream, uint64_t flags, void** arrays, std::index_sequence<I...>) {
  KERNEL<<<kGroups, nullptr, stream>>>(flags, static_cast<uint8_t*>(arrays[I])...);
}

}  // namespace

void run(std::vector<Bytes>& arrays) {
  check(aclInit(nullptr), "aclInit");
  check(aclrtSetDevice(0), "aclrtSetDevice");
  aclrtStream stream;
  check(aclrtCreateStream(&stream), "aclrtCreateStream");
  uint64_t flags;
  uint32_t flag_bytes;
  check(rtGetC2cCtrlAddr(&flags, &flag_bytes), "rtGetC2cCtrlAddr");

  void* on_device[kArgumentCount];
  for (size_t i = 0; i < kArgumentCount; ++i) {
    const size_t size = arrays[i].size();
    check(aclrtMalloc(&on_device[i], size + 32, ACL_MEM_MALLOC_HUGE_FIRST), "aclrtMalloc");
    if (size == 0) continue;
    check(aclrtMemcpy(on_device[i], size, arrays[i].data(), size, ACL_MEMCPY_HOST_TO_DEVICE),
          "aclrtMemcpy");
  }
  launch(stream, flags, on_device, std::make_index_sequence<kArgumentCount>());
  check(aclrtSynchronizeStream(stream), "the kernel");
  for (size_t i = 0; i < kArgumentCount; ++i) {
    const size_t size = arrays[i].size();
    if (kArguments[i].is_result) {
      check(aclrtMemcpy(arrays[i].data(), size, on_device[i], size, ACL_MEMCPY_DEVICE_TO_HOST),
            "aclrtMemcpy");
    }
    aclrtFree(on_device[i]);
  }
  aclrtDestroyStream(stream);
  aclrtResetDevice(0);
  aclFinalize();
}
