// Calls the library from a program: a thread, a device and a stream for each rank.
#pragma once

#include <chrono>
#include <future>
#include <thread>

#include "arrays.h"
#include "ascend_library.h"
#include "cann.h"

// The longest wait for a device, which the environment gives in seconds.
inline int32_t timeout_ms() {
  const char* given = std::getenv("ASCEND_NPU_TIMEOUT");
  const double seconds = given ? std::atof(given) : 120;
  if (!(seconds > 0)) fail("ASCEND_NPU_TIMEOUT must be a positive number of seconds.");
  return int32_t(std::clamp<double>(seconds * 1000, 1, INT32_MAX));
}

inline std::string advice_for(int code) {
  switch (code) {
    case 207001:
      return "The card is out of memory. Free it, or export for more ranks or a shorter context.";
    case 507014:
    case 507034:
    case 507046:
      return "The card did not finish in time. Raise ASCEND_NPU_TIMEOUT, or run the selftest.";
    case 507015:
    case 507035: return "A kernel faulted, and the card may need a reset. Run the selftest.";
    default: return "See whether `npu-smi info` lists a healthy card.";
  }
}

inline void check(int code, const char* function) {
  if (code == 0) return;
  const char* detail = aclGetRecentErrMsg();
  fail(function + (" gave " + std::to_string(code)) + ". " + advice_for(code) +
       (detail ? std::string("\n") + detail : ""));
}

#define CHECK(function, ...) check(function(__VA_ARGS__), #function)

// Refuses a host that has too few cards, or another kind of chip.
inline void check_cards([[maybe_unused]] const AscendLibrary& library) {
#ifndef WITHOUT_CANN
  uint32_t count = 0;
  CHECK(aclrtGetDeviceCount, &count);
  if (count < library.ranks) {
    fail("this needs " + std::to_string(library.ranks) + " Ascend devices, and the host has " +
         std::to_string(count) + ". Without any, use `make simulate`.");
  }
  const char* name = aclrtGetSocName();
  const std::string chip = name ? name : "unknown chip";
  const bool is_a2 = chip.rfind("Ascend910B", 0) == 0 && chip != "Ascend910B";  // an older chip
  const bool is_a3 = chip.rfind("Ascend910_93", 0) == 0;
  if (!is_a2 && !is_a3) fail("the card is an " + chip + ", but this needs an A2 or an A3.");
  int64_t cores = 0;
  CHECK(aclrtGetDeviceInfo, 0, ACL_DEV_ATTR_CUBE_CORE_NUM, &cores);
  if (cores < library.cube_cores) {
    fail("this is for the " + std::string(library.chip) + ", but the card is an " + chip +
         ", which has fewer cores. Export again for that chip.");
  }
#endif
}

#ifdef WITH_COLLECTIVES
// What the first rank of each group passes to the others, so that they can join it.
class Invitations {
 public:
  explicit Invitations(const AscendLibrary& library)
      : library_(library), promises_(library.grouping_count * library.ranks) {
    for (auto& promise : promises_) futures_.push_back(promise.get_future());
  }

  // Returns a rank's communicator in a grouping, once all of its group have called this.
  HcclComm join(uint32_t number, uint32_t rank) {
    const AscendGrouping& grouping = library_.groupings[number];
    const uint32_t* ranks = grouping.ranks;
    const uint32_t index = std::find(ranks, ranks + library_.ranks, rank) - ranks;
    const uint32_t member = index % grouping.group_size;
    const uint32_t group = number * library_.ranks + index - member;
    HcclRootInfo root;
    if (member == 0) {
      CHECK(HcclGetRootInfo, &root);
      promises_[group].set_value(root);
    }
    const std::shared_future<HcclRootInfo> future = futures_[group];
    if (future.wait_for(std::chrono::milliseconds(timeout_ms())) != std::future_status::ready) {
      fail("the ranks did not all start in time. Raise ASCEND_NPU_TIMEOUT.");
    }
    root = future.get();
    HcclComm communicator = nullptr;
    CHECK(HcclCommInitRootInfo, grouping.group_size, &root, member, &communicator);
    return communicator;
  }

 private:
  const AscendLibrary& library_;
  std::vector<std::promise<HcclRootInfo>> promises_;
  std::vector<std::shared_future<HcclRootInfo>> futures_;
};
#else
struct Invitations {
  explicit Invitations(const AscendLibrary&) {}
  void* join(uint32_t, uint32_t) { return nullptr; }
};
#endif

// One rank's device, with all that the library needs there. Only the thread that made it uses it.
class Rank {
 public:
  Rank(const AscendLibrary& library, uint32_t rank, Invitations& invitations) : number(rank) {
    CHECK(aclrtSetDevice, rank);
    CHECK(aclrtCreateStream, &stream_);
    for (uint32_t i = 0; i < library.grouping_count; ++i) {
      communicators_.push_back(invitations.join(i, rank));
    }
    constants_ = allocate(library.constant_bytes);
    upload(constants_, library.constants, library.constant_bytes);
    uint64_t workspace_bytes = 0;
    for (uint32_t i = 0; i < library.function_count; ++i) {
      workspace_bytes = std::max(workspace_bytes, library.functions[i].workspace_bytes);
    }
    workspace_ = allocate(workspace_bytes);
  }

  Rank(const Rank&) = delete;

  ~Rank() {
#ifdef WITH_COLLECTIVES
    for (HcclComm communicator : communicators_) CHECK(HcclCommDestroy, communicator);
#endif
    for (void* place : allocations_) CHECK(aclrtFree, place);
    CHECK(aclrtDestroyStream, stream_);
    CHECK(aclrtResetDevice, number);
  }

  // Returns device memory with every byte set to `fill`. It lasts as long as the rank.
  void* allocate(uint64_t bytes, int fill = 0) {
    bytes = std::max<uint64_t>(bytes, 1);
    void* place = nullptr;
    CHECK(aclrtMalloc, &place, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
    allocations_.push_back(place);
    CHECK(aclrtMemset, place, bytes, fill, bytes);
    return place;
  }

  void upload(void* to, const void* from, uint64_t bytes) {
    if (bytes) CHECK(aclrtMemcpy, to, bytes, from, bytes, ACL_MEMCPY_HOST_TO_DEVICE);
  }

  Bytes download(const void* from, uint64_t bytes) {
    Bytes copy(bytes);
    if (bytes) CHECK(aclrtMemcpy, copy.data(), bytes, from, bytes, ACL_MEMCPY_DEVICE_TO_HOST);
    return copy;
  }

  // Launches one of the library's functions, and waits for it.
  void call(uint32_t function, const std::vector<void*>& arrays) {
    const AscendCall call{stream_, arrays.data(),         constants_,  workspace_,
                          number,  communicators_.data(), timeout_ms()};
    const int code = ascend_launch(function, &call);
    check(code, ascend_last_error());
    CHECK(aclrtSynchronizeStreamWithTimeout, stream_, call.timeout_ms);
  }

  const uint32_t number;

 private:
  aclrtStream stream_ = nullptr;
  std::vector<void*> communicators_;
  std::vector<void*> allocations_;
  void* constants_;
  void* workspace_;
};

// Calls `work(rank)` for all of the library's ranks at once. Rank n has device n.
template <class Work>
void on_each_rank(Work work) {
  const AscendLibrary& library = *ascend_library();
  if (library.version != ASCEND_LIBRARY_VERSION) fail("the library is of another version.");
  CHECK(aclInit, nullptr);
  check_cards(library);
  Invitations invitations(library);
  std::vector<std::thread> threads;
  for (uint32_t number = 0; number < library.ranks; ++number) {
    threads.emplace_back([&, number] {
      Rank rank(library, number, invitations);
      work(rank);
    });
  }
  for (std::thread& thread : threads) thread.join();
  check(aclFinalize(), "aclFinalize");
}
