// Events: points in a stream that the host or another stream can wait for, and time.
#pragma once

#include "stream.h"

namespace stand_in {

// One recording of an event.
struct Mark {
  std::shared_ptr<Stream> stream;
  bool is_captured = false;
  std::optional<double> time_us;  // It is set when the stream gets there.

  // A stream that faults or is aborted never gets there.
  bool IsOver() const { return time_us || stream->IsIdle(); }
};

struct Event {
  int device;
  bool has_time;
  std::shared_ptr<Mark> latest;
};

Handles<Event>& Events();

}  // namespace stand_in
