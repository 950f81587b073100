#include "event.h"

namespace stand_in {
namespace {

void CreateEvent(aclrtEvent* handle, uint32_t flag) {
  Require(handle, "`event` is null");
  const bool has_time = flag & ACL_EVENT_TIME_LINE;
  *handle = Events().Add(std::make_shared<Event>(Event{CurrentDevice().id, has_time, nullptr}));
}

std::shared_ptr<Event> FindEvent(void* handle) {
  const auto event = Events().Find(handle);
  Require(event->device == CurrentDevice().id, "the event is not of this thread's device",
          ACL_ERROR_RT_PARAM_INVALID);
  return event;
}

// Returns null for an event that was never recorded, for which nothing waits.
std::shared_ptr<Mark> LatestMark(void* handle) {
  const auto mark = FindEvent(handle)->latest;
  Require(!mark || !mark->is_captured, "the event was recorded in a capture",
          ACL_ERROR_RT_EVENT_CAPTURED);
  return mark;
}

void SynchroniseEvent(void* handle, int32_t limit_ms) {
  const auto mark = LatestMark(handle);
  const bool is_over = Await([&] { return !mark || mark->IsOver(); }, limit_ms);
  RequireHealthy(CurrentDevice());
  if (!is_over) throw Failure{ACL_ERROR_RT_EVENT_SYNC_TIMEOUT, "the event has not happened"};
  if (mark && !mark->time_us) throw Failure{ACL_ERROR_RT_STREAM_ABORT, "the stream was aborted"};
}

double TimeOf(void* handle) {
  const auto mark = LatestMark(handle);
  Require(FindEvent(handle)->has_time, "the event was not created for timing",
          ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID);
  Require(mark && mark->time_us, "the event has not happened",
          ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID);
  return *mark->time_us;
}

}  // namespace

Handles<Event>& Events() {
  static auto& events = *new Handles<Event>("event");
  return events;
}

}  // namespace stand_in

using namespace stand_in;

aclError aclrtCreateEvent(aclrtEvent* event) {
  return Call(__func__, [&] { CreateEvent(event, ACL_EVENT_TIME_LINE); });
}

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t flag) {
  return Call(__func__, [&] { CreateEvent(event, flag); });
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag) {
  return Call(__func__, [&] { CreateEvent(event, flag); });
}

aclError aclrtDestroyEvent(aclrtEvent event) {
  return Call(__func__, [&] {
    FindEvent(event);
    Events().live.erase(event);
  });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream handle) {
  return Call(__func__, [&] {
    const auto stream = FindStream(handle);
    const auto mark = std::make_shared<Mark>(Mark{stream, stream->capture != nullptr, {}});
    FindEvent(event)->latest = mark;
    stream->Submit({"an event", ACL_ERROR_RT_TS_ERROR, [mark](Stream& running) {
                      mark->time_us = Devices()[running.device].time_us;
                      WakeWaiters();
                    }});
  });
}

aclError aclrtStreamWaitEvent(aclrtStream handle, aclrtEvent event) {
  return Call(__func__, [&] {
    const auto stream = FindStream(handle);
    const auto mark = LatestMark(event);
    Require(!stream->capture, "a captured stream cannot wait for work outside its capture",
            ACL_ERROR_RT_CAPTURE_DEPENDENCY);
    if (!mark) return;
    stream->Submit({"a wait for an event", ACL_ERROR_RT_TS_ERROR,
                    [mark](Stream& running) { running.Block([&] { return mark->IsOver(); }); }});
  });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  return Call(__func__, [&] { SynchroniseEvent(event, -1); });
}

aclError aclrtSynchronizeEventWithTimeout(aclrtEvent event, int32_t limit_ms) {
  return Call(__func__, [&] { SynchroniseEvent(event, limit_ms); });
}

aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end) {
  return Call(__func__, [&] {
    Require(milliseconds, "`ms` is null");
    const double elapsed_us = TimeOf(end) - TimeOf(start);
    Require(elapsed_us >= 0, "the end is before the start", ACL_ERROR_RT_EVENT_TIMESTAMP_REVERSAL);
    *milliseconds = elapsed_us / 1000;
  });
}
