// Streams. Each has a thread, which runs its tasks in order.
//
// A task starts only once some host thread waits, or after a delay. So a program that forgets to
// synchronise reads stale data every time, and not now and then.
#pragma once

#include <deque>

#include "device.h"

namespace stand_in {

class Stream;
struct Graph;

struct Task {
  std::string name;
  int fault_code;  // The device reports this if the task turns out to be a misuse.
  std::function<void(Stream&)> run;
};

class Stream : public std::enable_shared_from_this<Stream> {
 public:
  explicit Stream(int device) : device(device) {}

  // Queues a task, or records it if the stream is being captured.
  void Submit(Task task);
  // Queues several tasks for the host's price of one.
  void Queue(const std::vector<Task>& tasks);
  void Synchronise(int32_t limit_ms);
  bool IsIdle() const { return queue_.empty() && !is_running_; }

  // Drops the queued tasks, and ends the wait of the running one.
  void Abort();
  void Start();
  void Stop();
  void Wake() { has_work_.notify_one(); }

  // For a running task: waits for a condition, and returns whether it came true in time.
  bool Block(const std::function<bool()>& condition, int64_t limit_ms = -1);
  // For a running task: faults, hangs or crashes, if the test asked for that.
  void MeetInjections(const std::string& name);

  const int device;
  std::shared_ptr<Graph> capture;

 private:
  struct Queued {
    Task task;
    Clock::time_point due;
    double queued_us;  // on the device's clock
  };

  void Serve();
  void Run(const Task& task);

  std::deque<Queued> queue_;
  std::condition_variable_any has_work_;
  bool is_running_ = false;
  bool is_aborted_ = false;  // of the running task
  bool is_stopped_ = false;
  int aborts_ = 0;
};

Handles<Stream>& Streams();

// Returns a stream of this thread's device. A null handle stands for its default stream.
std::shared_ptr<Stream> FindStream(void* handle);

// Waits on the host, and lets every stream run meanwhile. Returns whether the condition came true.
bool Await(const std::function<bool()>& condition, int32_t limit_ms);

void ReclaimStreams(Device& device);

}  // namespace stand_in
