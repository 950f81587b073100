// Graphs: a stream's tasks, recorded once and replayed with the same pointers.
#pragma once

#include <thread>

#include "stream.h"

namespace stand_in {

struct Graph {
  int device;
  aclmdlRICaptureMode mode;
  std::thread::id thread;  // that began the capture
  bool is_spoilt = false;
  std::vector<Task> tasks;

  void Record(Task task);

  // Fails a call that a capture forbids, and so spoils the capture.
  [[noreturn]] void Refuse(int code, const std::string& problem);
};

Handles<Graph>& Graphs();

// Fails if a capture forbids this thread's synchronous copies and fills.
void RequireNoCapture();

}  // namespace stand_in
