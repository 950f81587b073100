// One launch of a Program: its core groups, shared out over threads.
#pragma once

#include <functional>
#include <string>

#include "core.h"

namespace ascend {

struct ResultArray {
  std::byte* data;
  size_t bytes;
};

// Threads that can take groups beside the caller. `start` runs a job on one of them.
struct Helpers {
  int64_t count;
  std::function<void(std::function<void()>)> start;
};

// Runs a Program, and returns the fault of the lowest group that had one, or else nothing.
// `operands` begins with the constants. A negative `seed` keeps the pipes in program order.
std::string RunLaunch(const Program& program, const std::vector<std::byte*>& operands,
                      const std::vector<ResultArray>& results, int64_t seed, int64_t vector_bits,
                      const Helpers& helpers);

}  // namespace ascend
