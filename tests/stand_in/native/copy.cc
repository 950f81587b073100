// Copies and fills, both those that the host waits for and those on a stream.
#include <cstring>

#include "clock.h"
#include "graph.h"
#include "memory.h"
#include "stream.h"

namespace stand_in {
namespace {

constexpr uintptr_t kCopyAlignment = 64;  // acl_rt.h asks it of a queued copy within a device

struct Copy {
  void* destination;
  const void* source;
  size_t size;
  int to, from;  // Each is a device or `kHost`.

  std::pair<Span, Span> Check() const {
    return {Resolve(destination, size, to, "the destination"),
            Resolve(source, size, from, "the source")};
  }

  const char* Direction() const {
    if (to == from) return to == kHost ? "on_host" : "on_device";
    return to == kHost ? "to_host" : "to_device";
  }

  void Run() const {
    const auto [target, origin] = Check();
    if (size) std::memmove(target.data(), origin.data(), size);
    Count(std::string("copies_") + Direction());
    Count(std::string("bytes_") + Direction(), size);
    if (to != kHost) DropFromL2(to, destination, size);
  }
};

struct Fill {
  void* destination;
  int value;
  size_t size;
  int device;

  Span Check() const { return Resolve(destination, size, device, "the destination"); }

  void Run() const {
    if (size) std::memset(Check().data(), value, size);
    Count("fills");
    DropFromL2(device, destination, size);
  }
};

void RequireRoom(size_t size, size_t capacity) {
  Require(size <= capacity, "the count is more than the destination's capacity");
}

Copy CopyOf(void* destination, const void* source, size_t size, aclrtMemcpyKind kind) {
  const int device = CurrentDevice().id;
  switch (kind) {
    case ACL_MEMCPY_HOST_TO_HOST: return {destination, source, size, kHost, kHost};
    case ACL_MEMCPY_HOST_TO_DEVICE: return {destination, source, size, device, kHost};
    case ACL_MEMCPY_DEVICE_TO_HOST: return {destination, source, size, kHost, device};
    case ACL_MEMCPY_DEVICE_TO_DEVICE: return {destination, source, size, device, device};
    default: throw Misuse(ACL_ERROR_INVALID_PARAM, "the stand-in lacks that kind of copy");
  }
}

void RequireQueueable(const Copy& copy, Stream& stream) {
  const auto destination = reinterpret_cast<uintptr_t>(copy.destination);
  const auto source = reinterpret_cast<uintptr_t>(copy.source);
  Require(copy.to != kHost || copy.from != kHost, "a stream cannot copy within the host",
          ACL_ERROR_RT_FEATURE_NOT_SUPPORT);
  if (copy.to == copy.from && copy.size) {
    Require((destination | source) % kCopyAlignment == 0,
            "a copy within a device must be aligned to 64 bytes", ACL_ERROR_RT_ADDR_UNALIGNED);
    Require(destination + copy.size <= source || source + copy.size <= destination,
            "the source and the destination overlap");
  }
  const bool is_pageable = (copy.to == kHost && !IsPinned(copy.destination)) ||
                           (copy.from == kHost && !IsPinned(copy.source));
  if (stream.capture && is_pageable) {
    stream.capture->Refuse(ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT,
                           "a captured copy needs host memory from aclrtMallocHost");
  }
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

// As on a card, this does not wait for any stream.
aclError aclrtMemcpy(void* destination, size_t capacity, const void* source, size_t size,
                     aclrtMemcpyKind kind) {
  return Call(__func__, [&] {
    RequireRoom(size, capacity);
    const Copy copy = CopyOf(destination, source, size, kind);
    RequireNoCapture();
    RequireHealthy(CurrentDevice());
    copy.Run();
  });
}

aclError aclrtMemcpyAsync(void* destination, size_t capacity, const void* source, size_t size,
                          aclrtMemcpyKind kind, aclrtStream handle) {
  return Call(__func__, [&] {
    RequireRoom(size, capacity);
    const auto stream = FindStream(handle);
    const Copy copy = CopyOf(destination, source, size, kind);
    copy.Check();
    RequireQueueable(copy, *stream);
    stream->Submit({"a queued copy", ACL_ERROR_RT_SYS_DMA, [copy](Stream&) { copy.Run(); }});
  });
}

aclError aclrtMemset(void* destination, size_t capacity, int32_t value, size_t size) {
  return Call(__func__, [&] {
    RequireRoom(size, capacity);
    RequireNoCapture();
    RequireHealthy(CurrentDevice());
    Fill{destination, value, size, CurrentDevice().id}.Run();
  });
}

aclError aclrtMemsetAsync(void* destination, size_t capacity, int32_t value, size_t size,
                          aclrtStream handle) {
  return Call(__func__, [&] {
    RequireRoom(size, capacity);
    const auto stream = FindStream(handle);
    const Fill fill{destination, value, size, stream->device};
    fill.Check();
    stream->Submit({"a queued fill", ACL_ERROR_RT_SYS_DMA, [fill](Stream&) { fill.Run(); }});
  });
}
