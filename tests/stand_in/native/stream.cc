#include "stream.h"

#include <csignal>
#include <thread>

#include "graph.h"

namespace stand_in {
namespace {

struct Aborted {};

int waiting_hosts = 0;

bool RunStreamsUntil(const std::function<bool()>& condition, int32_t limit_ms) {
  ++waiting_hosts;
  for (auto& [handle, stream] : Streams().live) stream->Wake();
  const bool came_true = WaitFor(condition, limit_ms);
  --waiting_hosts;
  return came_true;
}

void* NewStream() {
  const auto stream = std::make_shared<Stream>(CurrentDevice().id);
  stream->Start();
  return Streams().Add(stream);
}

void Destroy(void* handle) {
  Require(handle, "the default stream cannot be destroyed");
  const auto stream = FindStream(handle);
  Streams().live.erase(handle);
  stream->Stop();
}

std::vector<std::shared_ptr<Stream>> StreamsOf(int device) {
  std::vector<std::shared_ptr<Stream>> streams;
  for (auto& [handle, stream] : Streams().live) {
    if (stream->device == device) streams.push_back(stream);
  }
  return streams;
}

void SynchroniseDevice(int32_t limit_ms) {
  for (const auto& stream : StreamsOf(CurrentDevice().id)) stream->Synchronise(limit_ms);
  RequireHealthy(CurrentDevice());
}

}  // namespace

void Stream::Submit(Task task) {
  if (capture) return capture->Record(std::move(task));
  Queue({task});
}

void Stream::Queue(const std::vector<Task>& tasks) {
  const auto due = Clock::now() + std::chrono::milliseconds(Number("delay_ms"));
  double& host_time_us = Devices()[device].host_time_us;
  host_time_us += Number("queueing_us");
  if (queue_.empty()) Wake();
  for (const Task& task : tasks) queue_.push_back({task, due, host_time_us});
  // The host's own arithmetic on its tensors is not on the stream, and must find the work done.
  if (Number("host_tensors")) RunStreamsUntil([&] { return IsIdle(); }, -1);
}

void Stream::Synchronise(int32_t limit_ms) {
  if (capture) capture->Refuse(ACL_ERROR_RT_STREAM_CAPTURED, "the stream is being captured");
  const int aborts = aborts_;
  const bool is_idle = Await([&] { return IsIdle() || aborts_ != aborts; }, limit_ms);
  RequireHealthy(Devices()[device]);
  if (aborts_ != aborts) throw Failure{ACL_ERROR_RT_STREAM_ABORT, "the stream was aborted"};
  if (!is_idle) throw Failure{ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, "the stream is still busy"};
}

void Stream::Abort() {
  queue_.clear();
  is_aborted_ = true;
  ++aborts_;
  WakeWaiters();
  WaitFor([&] { return !is_running_ || !is_aborted_; });  // A later task may have started.
}

void Stream::Start() {
  std::thread([self = shared_from_this()] { self->Serve(); }).detach();
}

void Stream::Stop() {
  is_stopped_ = true;
  Abort();
  Wake();
}

bool Stream::Block(const std::function<bool()>& condition, int64_t limit_ms) {
  const bool came_true = WaitFor([&] { return is_aborted_ || condition(); }, limit_ms);
  if (is_aborted_) throw Aborted{};
  return came_true;
}

void Stream::MeetInjections(const std::string& name) {
  if (const Injection* injection = Strike("fault", name, device)) {
    throw Failure{injection->code, "the test injected this fault"};
  }
  if (Strike("hang", name, device)) Block([] { return false; });
  if (Strike("crash", name, device)) std::raise(SIGSEGV);
}

void Stream::Serve() {
  const std::lock_guard lock(TheLock());
  while (!is_stopped_) {
    if (queue_.empty()) {
      has_work_.wait(TheLock());
    } else if (const auto due = queue_.front().due; !waiting_hosts && Clock::now() < due) {
      has_work_.wait_until(TheLock(), due);
    } else {
      double& time_us = Devices()[device].time_us;
      time_us = std::max(time_us, queue_.front().queued_us);
      const Task task = std::move(queue_.front().task);
      queue_.pop_front();
      Run(task);
      if (queue_.empty() || is_aborted_) WakeWaiters();
    }
  }
}

// A device that has faulted drops all its work.
void Stream::Run(const Task& task) {
  std::optional<Failure>& fault = Devices()[device].fault;
  is_running_ = true;
  is_aborted_ = false;
  try {
    if (!fault) task.run(*this);
  } catch (const Failure& failure) {
    Report(task.name, failure);
    const int code = failure.is_misuse ? task.fault_code : failure.code;
    if (!fault) fault = Failure{code, task.name + ": " + failure.message};
  } catch (const Aborted&) {
  }
  is_running_ = false;
}

Handles<Stream>& Streams() {
  static auto& streams = *new Handles<Stream>("stream");
  return streams;
}

std::shared_ptr<Stream> FindStream(void* handle) {
  Device& device = CurrentDevice();
  if (!handle && !device.default_stream) device.default_stream = NewStream();
  const auto stream = Streams().Find(handle ? handle : device.default_stream);
  Require(stream->device == device.id, "the stream is not of this thread's device",
          ACL_ERROR_RT_STREAM_CONTEXT);
  return stream;
}

bool Await(const std::function<bool()>& condition, int32_t limit_ms) {
  Require(limit_ms > 0 || limit_ms == -1, "a time limit must be positive, or -1",
          ACL_ERROR_RT_PARAM_INVALID);
  Count("synchronisations");
  Count("unlimited_waits", limit_ms < 0);
  Device& device = CurrentDevice();
  const bool came_true = RunStreamsUntil(condition, limit_ms);
  device.host_time_us = std::max(device.host_time_us, device.time_us);
  return came_true;
}

void ReclaimStreams(Device& device) {
  const auto streams = StreamsOf(device.id);
  Streams().live.erase(device.default_stream);
  device.default_stream = nullptr;
  Streams().Reclaim(device.id);
  for (const auto& stream : streams) stream->Stop();
}

}  // namespace stand_in

using namespace stand_in;

aclError aclrtCreateStream(aclrtStream* stream) {
  return Call(__func__, [&] {
    Require(stream, "`stream` is null");
    *stream = NewStream();
  });
}

aclError aclrtDestroyStream(aclrtStream handle) {
  return Call(__func__, [&] {
    const auto stream = FindStream(handle);
    Require(!stream->capture, "the stream is being captured", ACL_ERROR_RT_STREAM_CAPTURED);
    Require(stream->IsIdle() || CurrentDevice().fault,
            "the stream has work left, and a card would wait for it without limit",
            ACL_ERROR_RT_STREAM_NOT_COMPLETE);
    Destroy(handle);
  });
}

aclError aclrtDestroyStreamForce(aclrtStream handle) {
  return Call(__func__, [&] { Destroy(handle); });
}

aclError aclrtStreamAbort(aclrtStream handle) {
  return Call(__func__, [&] {
    Require(handle, "the default stream cannot be aborted");
    FindStream(handle)->Abort();
  });
}

aclError aclrtSynchronizeStream(aclrtStream handle) {
  return Call(__func__, [&] { FindStream(handle)->Synchronise(-1); });
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream handle, int32_t limit_ms) {
  return Call(__func__, [&] { FindStream(handle)->Synchronise(limit_ms); });
}

aclError aclrtSynchronizeDevice() {
  return Call(__func__, [&] { SynchroniseDevice(-1); });
}

aclError aclrtSynchronizeDeviceWithTimeout(int32_t limit_ms) {
  return Call(__func__, [&] { SynchroniseDevice(limit_ms); });
}

aclError aclrtStreamQuery(aclrtStream handle, aclrtStreamStatus* status) {
  return Call(__func__, [&] {
    Require(status, "`status` is null");
    const bool is_idle = FindStream(handle)->IsIdle();
    *status = is_idle ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
  });
}
