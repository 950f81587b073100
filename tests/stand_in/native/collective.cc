// HCCL's collectives and transfers. Each blocks its stream until the other ranks' streams reach it.
#include <cstring>

#include "communicator.h"
#include "reduction.h"

namespace stand_in {
namespace {

using Parts = std::map<uint32_t, Part>;

// One rank's call.
struct Operation {
  std::string name;
  std::string signature;
  const void* sent;
  size_t sent_size;
  const void* received;
  size_t received_size;
  std::function<void(const Parts&)> complete;
  Channel channel = kEveryone;

  Part Check(int device) const {
    return {signature, Resolve(sent, sent_size, device, "the send buffer"),
            Resolve(received, received_size, device, "the receive buffer")};
  }
};

std::string Signature(const char* kind, uint64_t count, HcclDataType type, int reduction = -1) {
  const std::string by = reduction < 0 ? "" : " by operation " + to_string(reduction);
  return std::string(kind) + " of " + to_string(count) + " of type " + to_string(type) + by;
}

std::shared_ptr<Communicator> FindCommunicator(void* handle) {
  const auto communicator = Communicators().Find(handle, HCCL_E_PTR);
  Require(communicator->context == CurrentDevice().context,
          "the communicator is not of this thread's context", HCCL_E_PARA);
  return communicator;
}

std::string Disagreement(const Parts& parts) {
  const auto& [first_rank, first] = *parts.begin();
  for (const auto& [rank, part] : parts) {
    if (part.signature == first.signature) continue;
    return "rank " + to_string(first_rank) + " is at " + first.signature + ", but rank " +
           to_string(rank) + " is at " + part.signature;
  }
  return "";
}

void Conclude(Meeting& meeting, const Operation& operation) {
  meeting.disagreement = Disagreement(meeting.parts);
  if (meeting.disagreement.empty()) operation.complete(meeting.parts);
  meeting.is_over = true;
  Count("collectives");
  WakeWaiters();
}

void Attend(const Operation& operation, void* handle, Stream& stream) {
  const auto communicator = Communicators().Find(handle);
  const Part part = operation.Check(stream.device);
  stream.MeetInjections(operation.name);
  Group& group = *communicator->group;
  auto& open = group.meetings[operation.channel];
  if (!open) open = std::make_shared<Meeting>();
  const auto meeting = open;
  meeting->parts[communicator->rank] = part;
  double& time_us = Devices()[stream.device].time_us;
  meeting->time_us = std::max(meeting->time_us, time_us);
  if (meeting->parts.size() == (operation.channel == kEveryone ? group.size : 2)) {
    open.reset();
    Conclude(*meeting, operation);
  }
  if (!stream.Block([&] { return meeting->is_over; }, Number("hccl_timeout_ms"))) {
    throw Failure{ACL_ERROR_RT_FFTS_PLUS_TIMEOUT, "not every rank arrived in time"};
  }
  Require(meeting->disagreement.empty(), meeting->disagreement.c_str());
  time_us = std::max(time_us, meeting->time_us);
  // The host may have freed these meanwhile.
  operation.Check(stream.device);
  Communicators().Find(handle);
}

void Submit(const Operation& operation, void* communicator, void* handle) {
  FindCommunicator(communicator);
  const auto stream = FindStream(handle);
  try {
    operation.Check(stream->device);
  } catch (const Failure& failure) {
    throw Misuse(HCCL_E_PTR, failure.message);
  }
  stream->Submit({operation.name, ACL_ERROR_RT_FFTS_PLUS_EXCEPTION,
                  [=](Stream& running) { Attend(operation, communicator, running); }});
}

// Returns the same slice of what each rank sends, in rank order.
Bytes Gather(const Parts& parts, size_t offset, size_t size) {
  Bytes all(parts.size() * size);
  for (const auto& [rank, part] : parts) {
    if (size) std::memcpy(&all[rank * size], part.sent.data() + offset, size);
  }
  return all;
}

Bytes ReduceAll(const Parts& parts, Reducer reducer, HcclReduceOp reduction) {
  std::vector<const std::byte*> sent;
  for (const auto& [rank, part] : parts) sent.push_back(part.sent.data());
  return reducer(reduction, sent, parts.begin()->second.sent.size());
}

void Deliver(const Part& part, const std::byte* data) {
  if (part.received.size()) std::memcpy(part.received.data(), data, part.received.size());
}

// A transfer is complete only when both of its ends have reached it.
void SubmitTransfer(Operation operation, uint32_t from, uint32_t to, void* handle, void* stream) {
  const uint32_t ranks = FindCommunicator(handle)->group->size;
  Require(from != to && from < ranks && to < ranks, "the peer is not another rank", HCCL_E_PARA);
  operation.channel = {from, to};
  operation.complete = [=](const Parts& parts) {
    Deliver(parts.at(to), parts.at(from).sent.data());
  };
  Submit(operation, handle, stream);
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

HcclResult HcclAllReduce(void* sent, void* received, uint64_t count, HcclDataType type,
                         HcclReduceOp reduction, HcclComm communicator, aclrtStream stream) {
  return CallHccl(__func__, [&] {
    const Reducer reducer = ReducerOf(type, reduction);
    const size_t size = count * SizeOf(type);
    const auto complete = [=](const Parts& parts) {
      const Bytes total = ReduceAll(parts, reducer, reduction);
      for (const auto& [rank, part] : parts) Deliver(part, total.data());
    };
    const std::string signature = Signature("an all-reduce", count, type, reduction);
    Submit({"HcclAllReduce", signature, sent, size, received, size, complete}, communicator,
           stream);
  });
}

HcclResult HcclReduceScatter(void* sent, void* received, uint64_t count, HcclDataType type,
                             HcclReduceOp reduction, HcclComm communicator, aclrtStream stream) {
  return CallHccl(__func__, [&] {
    Require(type != HCCL_DATA_TYPE_INT16, "hccl.h does not list int16 here", HCCL_E_NOT_SUPPORT);
    const Reducer reducer = ReducerOf(type, reduction);
    const size_t size = count * SizeOf(type);
    const size_t whole = size * FindCommunicator(communicator)->group->size;
    const auto complete = [=](const Parts& parts) {
      const Bytes total = ReduceAll(parts, reducer, reduction);
      for (const auto& [rank, part] : parts) Deliver(part, total.data() + rank * size);
    };
    const std::string signature = Signature("a reduce-scatter", count, type, reduction);
    Submit({"HcclReduceScatter", signature, sent, whole, received, size, complete}, communicator,
           stream);
  });
}

HcclResult HcclAllGather(void* sent, void* received, uint64_t count, HcclDataType type,
                         HcclComm communicator, aclrtStream stream) {
  return CallHccl(__func__, [&] {
    const size_t size = count * SizeOf(type);
    const size_t whole = size * FindCommunicator(communicator)->group->size;
    const auto complete = [=](const Parts& parts) {
      const Bytes all = Gather(parts, 0, size);
      for (const auto& [rank, part] : parts) Deliver(part, all.data());
    };
    const std::string signature = Signature("an all-gather", count, type);
    Submit({"HcclAllGather", signature, sent, size, received, whole, complete}, communicator,
           stream);
  });
}

HcclResult HcclAlltoAll(const void* sent, uint64_t count, HcclDataType type, const void* received,
                        uint64_t received_count, HcclDataType received_type, HcclComm communicator,
                        aclrtStream stream) {
  return CallHccl(__func__, [&] {
    Require(count == received_count && type == received_type,
            "what is sent and what is received differ in count or type", HCCL_E_PARA);
    Require(sent != received, "an all-to-all cannot work in place", HCCL_E_PARA);
    const size_t size = count * SizeOf(type);
    const size_t whole = size * FindCommunicator(communicator)->group->size;
    const auto complete = [=](const Parts& parts) {
      for (const auto& [rank, part] : parts) Deliver(part, Gather(parts, rank * size, size).data());
    };
    const std::string signature = Signature("an all-to-all", count, type);
    Submit({"HcclAlltoAll", signature, sent, whole, received, whole, complete}, communicator,
           stream);
  });
}

HcclResult HcclSend(void* sent, uint64_t count, HcclDataType type, uint32_t peer,
                    HcclComm communicator, aclrtStream stream) {
  return CallHccl(__func__, [&] {
    const std::string signature = Signature("a transfer", count, type);
    const Operation operation{"HcclSend", signature, sent, count * SizeOf(type), nullptr, 0, {}};
    SubmitTransfer(operation, FindCommunicator(communicator)->rank, peer, communicator, stream);
  });
}

HcclResult HcclRecv(void* received, uint64_t count, HcclDataType type, uint32_t peer,
                    HcclComm communicator, aclrtStream stream) {
  return CallHccl(__func__, [&] {
    const std::string signature = Signature("a transfer", count, type);
    const Operation operation{"HcclRecv",           signature, nullptr, 0, received,
                              count * SizeOf(type), {}};
    SubmitTransfer(operation, peer, FindCommunicator(communicator)->rank, communicator, stream);
  });
}
