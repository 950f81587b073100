// HCCL's communicators, and the meetings of their ranks' streams.
#pragma once

#include <hccl/hccl.h>

#include "memory.h"
#include "stream.h"

namespace stand_in {

// One rank's share in an operation.
struct Part {
  std::string signature;  // What all ranks must agree on.
  Span sent, received;
};

struct Meeting {
  std::map<uint32_t, Part> parts;  // by rank
  bool is_over = false;
  double time_us = 0;  // It ends when the last rank arrives.
  std::string disagreement;
};

// The ranks that meet for a collective, which is everyone, or a sender and a receiver.
using Channel = std::pair<int64_t, int64_t>;
inline constexpr Channel kEveryone{-1, -1};

// What the ranks of one communicator share.
struct Group {
  uint32_t size = 0;
  std::map<uint32_t, int> devices;                       // of the ranks that have joined
  std::map<Channel, std::shared_ptr<Meeting>> meetings;  // that wait for more ranks
};

struct Communicator {
  int device;
  void* context;
  uint32_t rank;
  std::shared_ptr<Group> group;
};

// It is inline so that the counters, which are in the other library, can read it.
inline Handles<Communicator>& Communicators() {
  static auto& communicators = *new Handles<Communicator>("communicator");
  return communicators;
}

// Runs the body of a public function of HCCL, and returns its code.
HcclResult CallHccl(const char* name, const std::function<void()>& body);

}  // namespace stand_in
