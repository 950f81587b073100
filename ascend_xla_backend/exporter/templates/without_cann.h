// The few calls of ACL and HCCL that an export makes, for running it on Huawei's CPU simulator.
// Device memory is the host's, a stream does its work at once, and a rank is a thread.
#pragma once

#include <algorithm>
#include <array>
#include <barrier>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <stdfloat>
#include <vector>

using aclrtStream = void*;
using HcclComm = void*;
enum { ACL_MEM_MALLOC_HUGE_FIRST };
enum { ACL_MEMCPY_HOST_TO_DEVICE, ACL_MEMCPY_DEVICE_TO_HOST, ACL_MEMCPY_DEVICE_TO_DEVICE };
enum HcclReduceOp { HCCL_REDUCE_SUM, HCCL_REDUCE_MAX, HCCL_REDUCE_MIN };
enum HcclDataType {
  HCCL_DATA_TYPE_INT8,
  HCCL_DATA_TYPE_INT16,
  HCCL_DATA_TYPE_INT32,
  HCCL_DATA_TYPE_FP16,
  HCCL_DATA_TYPE_BFP16,
  HCCL_DATA_TYPE_FP32,
};

inline int aclInit(const char*) { return 0; }
inline int aclFinalize() { return 0; }
inline int aclrtSetDevice(int32_t) { return 0; }
inline int aclrtResetDevice(int32_t) { return 0; }
inline int aclrtCreateStream(aclrtStream*) { return 0; }
inline int aclrtDestroyStream(aclrtStream) { return 0; }
inline int aclrtSynchronizeStreamWithTimeout(aclrtStream, int32_t) { return 0; }
inline int aclrtGetHardwareSyncAddr(void**) { return 0; }
inline const char* aclGetRecentErrMsg() { return nullptr; }

inline int aclrtMalloc(void** place, size_t bytes, int) {
  return posix_memalign(place, 512, bytes) ? 207001 : 0;  // ACL's code for no memory
}

inline int aclrtFree(void* place) {
  std::free(place);
  return 0;
}

inline int aclrtMemcpy(void* to, size_t, const void* from, size_t bytes, int) {
  std::memmove(to, from, bytes);
  return 0;
}

inline int aclrtMemcpyAsync(void* to, size_t, const void* from, size_t bytes, int, aclrtStream) {
  std::memmove(to, from, bytes);
  return 0;
}

inline int aclrtMemset(void* place, size_t, int32_t value, size_t bytes) {
  std::memset(place, value, bytes);
  return 0;
}

inline int aclrtMemsetAsync(void* place, size_t, int32_t value, size_t bytes, aclrtStream) {
  std::memset(place, value, bytes);
  return 0;
}

namespace without_cann {

using Message = std::vector<uint8_t>;

struct Group {
  std::mutex mutex;
  std::condition_variable has_mail;
  std::optional<std::barrier<>> barrier;
  std::vector<Message> offered;                                       // by each member
  std::map<std::pair<uint32_t, uint32_t>, std::deque<Message>> mail;  // by sender and receiver
};

struct Member {
  Group& group;
  uint32_t rank;
};

inline Member& member_of(HcclComm communicator) { return *static_cast<Member*>(communicator); }

inline size_t size_of(HcclDataType type) {
  if (type == HCCL_DATA_TYPE_INT8) return 1;
  return type == HCCL_DATA_TYPE_INT32 || type == HCCL_DATA_TYPE_FP32 ? 4 : 2;
}

// Returns some bytes of what each member offers, in the order of their ranks.
inline Message exchange(const Member& member, const void* offer, size_t offer_bytes, size_t start,
                        size_t bytes) {
  Group& group = member.group;
  const auto* first = static_cast<const uint8_t*>(offer);
  group.offered[member.rank].assign(first, first + offer_bytes);
  group.barrier->arrive_and_wait();
  Message joined;
  for (const Message& each : group.offered) {
    joined.insert(joined.end(), each.begin() + start, each.begin() + start + bytes);
  }
  group.barrier->arrive_and_wait();
  return joined;
}

// Combines runs of `count` elements in order, and rounds once, as the emulator does.
template <class T, class Wide>
void combine(const Message& joined, void* result, size_t count, HcclReduceOp how) {
  const T* values = reinterpret_cast<const T*>(joined.data());
  for (size_t i = 0; i < count; ++i) {
    Wide total = values[i];
    for (size_t j = i + count; j < joined.size() / sizeof(T); j += count) {
      const Wide next = values[j];
      if (how == HCCL_REDUCE_SUM) total += next;
      if (how == HCCL_REDUCE_MAX) total = std::max(total, next);
      if (how == HCCL_REDUCE_MIN) total = std::min(total, next);
    }
    static_cast<T*>(result)[i] = T(total);
  }
}

inline int reduce(const Message& joined, void* result, size_t count, HcclDataType type,
                  HcclReduceOp how) {
  constexpr std::array kByType = {
      combine<int8_t, int64_t>,       combine<int16_t, int64_t>,       combine<int32_t, int64_t>,
      combine<std::float16_t, float>, combine<std::bfloat16_t, float>, combine<float, float>,
  };
  kByType[type](joined, result, count, how);
  return 0;
}

}  // namespace without_cann

struct HcclRootInfo {
  without_cann::Group* group;
};

inline int HcclGetRootInfo(HcclRootInfo* root) {
  root->group = new without_cann::Group;  // it lasts until the process ends
  return 0;
}

inline int HcclCommInitRootInfo(uint32_t ranks, const HcclRootInfo* root, uint32_t rank,
                                HcclComm* communicator) {
  without_cann::Group& group = *root->group;
  const std::lock_guard lock(group.mutex);
  if (!group.barrier) {
    group.barrier.emplace(ranks);
    group.offered.resize(ranks);
  }
  *communicator = new without_cann::Member{group, rank};
  return 0;
}

inline int HcclCommDestroy(HcclComm communicator) {
  delete &without_cann::member_of(communicator);
  return 0;
}

inline int HcclAllReduce(void* from, void* to, uint64_t count, HcclDataType type, HcclReduceOp how,
                         HcclComm communicator, aclrtStream) {
  using namespace without_cann;
  const size_t bytes = count * size_of(type);
  return reduce(exchange(member_of(communicator), from, bytes, 0, bytes), to, count, type, how);
}

inline int HcclReduceScatter(void* from, void* to, uint64_t count, HcclDataType type,
                             HcclReduceOp how, HcclComm communicator, aclrtStream) {
  using namespace without_cann;
  const Member& member = member_of(communicator);
  const size_t bytes = count * size_of(type);
  const size_t whole = bytes * member.group.offered.size();
  return reduce(exchange(member, from, whole, member.rank * bytes, bytes), to, count, type, how);
}

inline int HcclAllGather(void* from, void* to, uint64_t count, HcclDataType type,
                         HcclComm communicator, aclrtStream) {
  using namespace without_cann;
  const size_t bytes = count * size_of(type);
  std::ranges::copy(exchange(member_of(communicator), from, bytes, 0, bytes),
                    static_cast<uint8_t*>(to));
  return 0;
}

inline int HcclAlltoAll(void* from, uint64_t count, HcclDataType type, void* to, uint64_t,
                        HcclDataType, HcclComm communicator, aclrtStream) {
  using namespace without_cann;
  const Member& member = member_of(communicator);
  const size_t bytes = count * size_of(type);
  const size_t whole = bytes * member.group.offered.size();
  std::ranges::copy(exchange(member, from, whole, member.rank * bytes, bytes),
                    static_cast<uint8_t*>(to));
  return 0;
}

inline int HcclSend(uint8_t* from, uint64_t count, HcclDataType type, uint32_t peer,
                    HcclComm communicator, aclrtStream) {
  const auto& [group, rank] = without_cann::member_of(communicator);
  const std::lock_guard lock(group.mutex);
  group.mail[{rank, peer}].emplace_back(from, from + count * without_cann::size_of(type));
  group.has_mail.notify_all();
  return 0;
}

inline int HcclRecv(uint8_t* to, uint64_t, HcclDataType, uint32_t peer, HcclComm communicator,
                    aclrtStream) {
  const auto& [group, rank] = without_cann::member_of(communicator);
  std::unique_lock lock(group.mutex);
  auto& queue = group.mail[{peer, rank}];
  group.has_mail.wait(lock, [&] { return !queue.empty(); });
  std::ranges::copy(queue.front(), to);
  queue.pop_front();
  return 0;
}
