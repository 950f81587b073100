#include "memory.h"

#include <sys/mman.h>

#include <cstring>

#include "device.h"

namespace stand_in {

// One allocation. A device's takes up the host's memory only once it is used.
class Block {
 public:
  Block(int owner, uintptr_t address, size_t size) : owner(owner), address(address), size(size) {}

  ~Block() {
    // Pinned pages stay reserved and unreadable, so that the host's use after free crashes.
    if (owner == kHost) mmap(data(), size, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0);
  }

  std::byte* data() {
    if (owner == kHost) return reinterpret_cast<std::byte*>(address);
    std::call_once(is_filled_, [&] {
      storage_.reset(new std::byte[size]);
      FillWithGarbage(storage_.get(), size);
    });
    return storage_.get();
  }

  const int owner;
  const uintptr_t address;
  const size_t size;

 private:
  std::once_flag is_filled_;
  std::unique_ptr<std::byte[]> storage_;
};

namespace {

constexpr uintptr_t kFirstDeviceAddress = uintptr_t{1} << 54;
constexpr uintptr_t kDeviceSpace = uintptr_t{1} << 46;
constexpr size_t kAlignment = 512;

struct Allocation {
  size_t size;
  std::shared_ptr<Block> block;  // It is null once it is freed.
};

auto& allocations = *new std::map<uintptr_t, Allocation>;
auto& usage = *new std::map<int, Usage>;

std::string Describe(int owner) {
  return owner == kHost ? "host memory" : "memory of device " + to_string(owner);
}

Allocation* AllocationAt(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return nullptr;
  auto& [start, allocation] = *std::prev(next);
  return address - start < allocation.size ? &allocation : nullptr;
}

void* Add(int owner, uintptr_t address, size_t size) {
  allocations[address] = {size, std::make_shared<Block>(owner, address, size)};
  usage[owner].blocks += 1;
  usage[owner].bytes += size;
  return reinterpret_cast<void*>(address);
}

void Release(Allocation& allocation) {
  usage[allocation.block->owner].blocks -= 1;
  usage[allocation.block->owner].bytes -= allocation.size;
  allocation.block.reset();
}

void Free(void* pointer) {
  const auto found = allocations.find(reinterpret_cast<uintptr_t>(pointer));
  Require(found != allocations.end(), "the pointer is not the start of an allocation",
          ACL_ERROR_RT_PARAM_INVALID);
  Require(found->second.block != nullptr, "double free", ACL_ERROR_RT_PARAM_INVALID);
  Release(found->second);
}

size_t FreeBytes(int device) {
  return std::max<int64_t>(Number("memory_bytes") - usage[device].bytes, 0);
}

// Leaves a gap after each allocation, so that a pointer just past one is not in the next.
uintptr_t NewAddress(int device, size_t size) {
  static auto& offsets = *new std::map<int, uintptr_t>;
  const uintptr_t address = kFirstDeviceAddress + device * kDeviceSpace + offsets[device];
  offsets[device] += (size / kAlignment + 2) * kAlignment;
  return address;
}

}  // namespace

std::byte* Span::data() const {
  if (!block_) return reinterpret_cast<std::byte*>(address_);
  return block_->data() + (address_ - block_->address);
}

int OwnerOf(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  return address < kFirstDeviceAddress ? kHost : (address - kFirstDeviceAddress) / kDeviceSpace;
}

bool IsPinned(const void* pointer) { return OwnerOf(pointer) == kHost && AllocationAt(pointer); }

Span Resolve(const void* pointer, size_t size, int device, const std::string& what) {
  if (size == 0) return {};
  const auto refusal = [&](const std::string& problem) {
    return Misuse(ACL_ERROR_RT_PARAM_INVALID, what + " " + problem);
  };
  if (!pointer) throw refusal("is null");
  const int owner = OwnerOf(pointer);
  if (owner != device && !(owner == kHost && Number("host_tensors"))) {
    throw refusal("is " + Describe(owner) + ", and must be " + Describe(device));
  }
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const Allocation* allocation = AllocationAt(pointer);
  if (!allocation && owner == kHost) return {nullptr, address, size};
  if (!allocation) throw refusal("is in no allocation");
  if (!allocation->block) throw refusal("is used after it was freed");
  const size_t left = allocation->block->address + allocation->size - address;
  if (size > left) throw refusal("runs " + to_string(size - left) + " bytes past the end");
  return {allocation->block, address, size};
}

size_t Available(const void* pointer, size_t size) {
  const Allocation* allocation = AllocationAt(pointer);
  if (!allocation || !allocation->block) return size;
  const uintptr_t end = allocation->block->address + allocation->size;
  return std::min(size, end - reinterpret_cast<uintptr_t>(pointer));
}

void FillWithGarbage(std::byte* data, size_t size) {
  constexpr uint16_t kGarbage = 0x7fff;
  std::memcpy(data, &kGarbage, std::min(size, sizeof kGarbage));
  for (size_t done = sizeof kGarbage; done < size; done *= 2) {
    std::memcpy(data + done, data, std::min(done, size - done));
  }
}

Usage UsageOf(int device) { return usage[device]; }

void ReclaimMemory(int device) {
  for (auto& [address, allocation] : allocations) {
    if (!allocation.block || allocation.block->owner != device) continue;
    Release(allocation);
    Count("reclaimed");
  }
}

}  // namespace stand_in

using namespace stand_in;

aclError aclrtMalloc(void** pointer, size_t size, aclrtMemMallocPolicy) {
  return Call(__func__, [&] {
    Require(pointer && size, "`devPtr` is null, or the size is 0");
    const int device = CurrentDevice().id;
    if (size > FreeBytes(device)) {
      throw Failure{ACL_ERROR_RT_MEMORY_ALLOCATION, "the device is out of memory"};
    }
    *pointer = Add(device, NewAddress(device, size), size);
    Count("allocations");
  });
}

aclError aclrtFree(void* pointer) {
  return Call(__func__, [&] {
    Require(pointer, "`devPtr` is null");
    Require(OwnerOf(pointer) == CurrentDevice().id, "the pointer is not of this thread's device",
            ACL_ERROR_RT_PARAM_INVALID);
    Free(pointer);
  });
}

aclError aclrtMallocHost(void** pointer, size_t size) {
  return Call(__func__, [&] {
    Require(pointer && size, "`hostPtr` is null, or the size is 0");
    CurrentDevice();
    void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (pages == MAP_FAILED) {
      throw Failure{ACL_ERROR_RT_MEMORY_ALLOCATION, "the host is out of memory"};
    }
    FillWithGarbage(static_cast<std::byte*>(pages), size);
    *pointer = Add(kHost, reinterpret_cast<uintptr_t>(pages), size);
    Count("allocations");
  });
}

aclError aclrtFreeHost(void* pointer) {
  return Call(__func__, [&] {
    Require(IsPinned(pointer), "the pointer is not from aclrtMallocHost");
    CurrentDevice();
    Free(pointer);
  });
}

aclError aclrtGetMemInfo(aclrtMemAttr kind, size_t* free, size_t* total) {
  return Call(__func__, [&] {
    Require(free && total, "a pointer is null");
    Require(kind == ACL_HBM_MEM, "the stand-in has only HBM");
    *free = FreeBytes(CurrentDevice().id);
    *total = Number("memory_bytes");
  });
}
