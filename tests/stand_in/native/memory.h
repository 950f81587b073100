// Device memory and pinned host memory.
//
// A device's addresses lie outside any that a process can map, so the host crashes if it reads one.
// No address is used twice, so a stale pointer is always caught.
#pragma once

#include <cstddef>

#include "call.h"

namespace stand_in {

inline constexpr int kHost = -1;  // in place of a device

class Block;

// Some bytes that were found to be valid. They stay in being for as long as this does.
class Span {
 public:
  Span() = default;
  Span(std::shared_ptr<Block> block, uintptr_t address, size_t size)
      : block_(std::move(block)), address_(address), size_(size) {}

  // Where the stand-in itself keeps them.
  std::byte* data() const;
  size_t size() const { return size_; }

 private:
  std::shared_ptr<Block> block_;  // It is null for the host's ordinary memory.
  uintptr_t address_ = 0;
  size_t size_ = 0;
};

// Checks a pointer that must be to one device's memory, or to the host's. `what` names it.
Span Resolve(const void* pointer, size_t size, int device, const std::string& what);

// Returns how many of `size` bytes lie in the pointer's allocation, or all if it is in none.
size_t Available(const void* pointer, size_t size);

// Returns the device whose address this is, or else `kHost`.
int OwnerOf(const void* pointer);
bool IsPinned(const void* pointer);

// Fills bytes with what is NaN in every float type, and a large number in every integer type.
void FillWithGarbage(std::byte* data, size_t size);

struct Usage {
  int64_t blocks = 0, bytes = 0;
};
Usage UsageOf(int device);

void ReclaimMemory(int device);

}  // namespace stand_in
