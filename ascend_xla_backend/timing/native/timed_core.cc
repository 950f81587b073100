#include "timed_core.h"

#include <stdexcept>

namespace ascend::timing {
namespace {

constexpr int kScalar = int(Word::kS);
constexpr int kEventsInBurst = 4;  // a burst takes about as long to model as this many statements

}  // namespace

Core::Core(Shared& shared, int number, Link* links)
    : shared_(shared),
      run_(shared.run),
      number_(number),
      group_(number / kCoresInGroup),
      role_(number % kCoresInGroup),
      links_(links),
      stream_(role_ ? shared.program.vector : shared.program.cube),
      first_(role_ ? shared.program.cube.size() : 0),
      end_(first_ + stream_.size()),
      busy_(run_.busy + number * kPipes),
      traced_(run_.spans && run_.traced_group == group_),
      next_(first_),
      variables_(shared.program.variables),
      in_guessed_loop_(stream_.size()),
      instruction_cache_(
          role_ ? run_.hardware.vector_icache_bytes : run_.hardware.cube_icache_bytes,
          run_.code[end_] - run_.code[first_]) {
  variables_.Set(kGroupVariable, group_);
  variables_.Set(kLaneVariable, role_ - 1);
  size_t ring = 1;
  while (ring < run_.hardware.queue_depth) ring *= 2;
  for (Pipe& pipe : pipes_) pipe.queue.resize(stream_.empty() ? 0 : ring);
}

bool Core::Advance() {
  for (bool moved = false;; moved = true) {
    bool progress = false;
    for (int pipe = kScalar + 1; pipe < kPipes; ++pipe) {
      while (Start(pipe)) progress = true;
    }
    while (Issue()) progress = true;
    if (!progress) return moved;
  }
}

Moment Core::Finish() const {
  Moment last = now_;
  for (const Pipe& pipe : pipes_) {
    if (pipe.next != pipe.end) {
      Fail(pipe.queue[pipe.next % pipe.queue.size()].statement, kDeadlock);
    }
    last = Later(last, Later(pipe.free, pipe.done));
  }
  if (next_ != end_) Fail(next_, kDeadlock);
  return last;
}

void Core::DryRun(std::vector<int64_t>& counts, int64_t& budget) {
  while (next_ != end_) {
    if (--budget < 0) {
      Fail(next_,
           "is in a launch that is too long to time. Check that its loops end, or use smaller "
           "shapes");
    }
    ++counts[next_];
    Execute(At(next_));
  }
}

// The scalar unit.

bool Core::Issue() {
  if (holding_pipe_ != kScalar && !Drain(holding_pipe_, holding_pipe_)) return false;
  holding_pipe_ = kScalar;
  if (next_ == end_) return false;
  if (fetched_ != next_) Fetch();
  const Statement& statement = At(next_);
  const auto& x = statement.operands;
  if (statement.pipe != Word::kS) return Enqueue(statement);
  if (IsSynchronisation(statement.opcode)) {
    const double reached = now_.time;
    const bool drains = statement.opcode == Opcode::kPipeBarrier && x[0].word == Word::kAll;
    if (!(drains ? Drain(0, kPipes - 1) : Synchronise(next_, now_, now_))) return false;
    Record(next_, reached, now_.time);
  }
  Count(next_);
  Spend(run_.costs[next_].issue);
  if (statement.opcode == Opcode::kLoad) AwaitScalar(x[1]);
  Execute(statement);
  return true;
}

// Does what a statement does to the variables, and moves on to the next.
void Core::Execute(const Statement& statement) {
  if (IsJump(statement.opcode)) return Branch(statement);
  const auto& x = statement.operands;
  if (statement.opcode == Opcode::kGetvalue) {
    variables_.Set(x[0].value.constant, std::nullopt);  // tiles have no data here
  } else if (statement.opcode == Opcode::kLoad) {
    variables_.Set(x[0].value.constant, Load(x[1]));
  } else if (SetsVariable(statement.opcode)) {
    variables_.Set(x[0].value.constant, variables_.Compute(statement));
  }
  ++next_;
}

// The scalar unit stalls for each line of code that is missing, while the other pipes go on.
void Core::Fetch() {
  const int64_t origin = run_.code[first_];
  const int64_t misses =
      instruction_cache_.Fetch(run_.code[next_] - origin, run_.code[next_ + 1] - origin);
  Spend(misses * run_.hardware.memory_latency_cycles, Cause::kFetch);
  fetched_ = next_;
}

// Where the condition is not known, an `if` is entered and a loop runs once. All three cores of a
// group guess alike, so their signals still pair up.
void Core::Branch(const Statement& statement) {
  const int here = next_ - first_, target = statement.operands[0].value.constant;
  Value holds = 0;
  if (statement.opcode == Opcode::kJumpUnless) {
    holds = variables_.Evaluate(statement.operands[1].value);
    if (!holds) {
      ++run_.guesses[next_];
      holds = !in_guessed_loop_[here];
      const bool is_loop = stream_[target - 1].operands[0].value.constant <= here;
      in_guessed_loop_[here] = is_loop && *holds;
    } else if (!*holds) {
      in_guessed_loop_[here] = false;
    }
  }
  next_ = int32_t(*holds) ? next_ + 1 : first_ + target;
}

// Only an array with values is known not to change, and so may stay in the scalar unit's cache.
void Core::AwaitScalar(const Operand& window) {
  const Transfer place = Locate(window, false);
  if (place.rows == 0) return;
  const uint64_t line = place.address / kScalarLineBytes;
  uint64_t& cached = scalar_cache_[(line + window.memory * 37) % kScalarCacheLines];
  if (cached != line || window.memory == kWorkspace) {
    Spend(run_.hardware.memory_latency_cycles, Cause::kLatency);
  }
  cached = line;
}

Value Core::Load(const Operand& window) {
  const Transfer place = Locate(window, false);
  if (place.rows == 0) return 0;  // past the array's edge
  const std::byte* values = place.array->values;
  const Value offset = variables_.EvaluateSaturated(window.value);
  return values && offset ? Value(LoadScalar(window.dtype, values + *offset)) : std::nullopt;
}

bool Core::Enqueue(const Statement& statement) {
  const Cost& cost = run_.costs[next_];
  Pipe& pipe = pipes_[int(statement.pipe)];
  for (; pipe.slots + cost.slots > run_.hardware.queue_depth; ++pipe.oldest) {
    if (pipe.oldest == pipe.next) return false;
    const Queued& oldest = pipe.at(pipe.oldest);
    now_ = Later(now_, oldest.started);
    pipe.slots -= run_.costs[oldest.statement].slots;
  }
  Count(next_);
  pipe.slots += cost.slots;
  Queued& queued = pipe.at(pipe.end++);
  queued.statement = next_;
  queued.transfer.rows = 0;
  if (cost.rate) {
    const bool writes = statement.opcode != Opcode::kTload;
    Transfer& transfer = queued.transfer = Locate(statement.operands[!writes], writes);
    transfer.adds = statement.is_atomic;
    (writes ? transfer.array->written : transfer.array->read) += transfer.rows * transfer.row_bytes;
  }
  // The pipe can start on the first machine instruction while the rest are being issued.
  const double first = cost.slots > 1 ? run_.hardware.issue_cycles : cost.issue;
  Spend(first);
  queued.issued = now_;
  Spend(cost.issue - first);
  if (cost.holds_issue) holding_pipe_ = int(statement.pipe);
  ++next_;
  Start(int(statement.pipe));
  return true;
}

// A window whose valid extent is not known is whole, and one whose address is not known misses L2.
Transfer Core::Locate(const Operand& window, bool writes) {
  const Value offset = variables_.EvaluateSaturated(window.value);
  const Value valid_rows = variables_.EvaluateSaturated(window.valid_rows);
  const Value valid_columns = variables_.EvaluateSaturated(window.valid_columns);
  const bool is_known = offset && valid_rows && valid_columns;
  if (!is_known && At(next_).opcode != Opcode::kLoad) ++run_.guesses[next_];
  auto clip = [](Value valid, int64_t size) {
    return std::clamp<int64_t>(valid.value_or(size), 0, size);
  };
  const int64_t size = SizeOf(window.dtype), stride = window.pitch * size;
  const int64_t row_bytes = clip(valid_columns, window.columns) * size;
  const int64_t rows = row_bytes ? clip(valid_rows, window.rows) : 0;

  const Memory& memory = shared_.program.memories[window.memory];
  const int64_t start = offset.value_or(0), end = start + (rows - 1) * stride + row_bytes;
  if (rows && (start < 0 || start >= memory.size || end > memory.size)) {
    if (is_known) Fail(next_, DescribeOverrun(memory, start, end));
    if (At(next_).opcode == Opcode::kLoad) return {};
  }
  const bool is_workspace = window.memory == kWorkspace;
  Array* array = run_.arrays + (window.memory - kWorkspace);
  const bool cached = (offset || is_workspace) && !array->bypasses_l2;
  const uint64_t origin = array->address + (is_workspace ? group_ * run_.workspace_stride : 0);
  return {array, origin + start, rows, row_bytes, stride, writes, cached};
}

bool Core::Drain(int first_pipe, int last_pipe) {
  for (int pipe = first_pipe; pipe <= last_pipe; ++pipe) {
    if (pipes_[pipe].next != pipes_[pipe].end) return false;
  }
  for (int pipe = first_pipe; pipe <= last_pipe; ++pipe) {
    now_ = Later(now_, Later(pipes_[pipe].free, pipes_[pipe].done));
  }
  return true;
}

void Core::Spend(double cycles, Cause cause) {
  if (cycles <= 0) return;
  const double start = now_.time;
  now_ = shared_.history.After(now_, cycles, next_, cause);
  busy_[kScalar] += cycles;
  if (!traced_) return;
  if (open_span_ >= 0 && run_.spans[open_span_].end == start) {
    run_.spans[open_span_].end = now_.time;
  } else if (run_.span_count < run_.max_spans) {
    open_span_ = run_.span_count;
    Record(kIssuing, start, now_.time);
  }
}

// The other pipes.

bool Core::Start(int number) {
  Pipe& pipe = pipes_[number];
  if (pipe.next == pipe.end || pipe.in_transfer) return false;
  Queued& queued = pipe.at(pipe.next);
  pipe.free = Later(pipe.free, queued.issued);
  if (IsSynchronisation(At(queued.statement).opcode)) {
    const double reached = pipe.free.time;
    if (!Synchronise(queued.statement, pipe.free, Later(pipe.free, pipe.done))) return false;
    if (At(queued.statement).opcode == Opcode::kWaitFlag) {
      Record(queued.statement, std::max(reached, pipe.done.time), pipe.free.time);
    }
    queued.started = pipe.free;
    ++pipe.next;
    return true;
  }
  queued.started = pipe.free;
  const double work = run_.costs[queued.statement].work;
  pipe.free = shared_.history.After(pipe.free, work, queued.statement, Cause::kWork);
  RequestOrComplete(number);
  return true;
}

bool Core::Serve(int number) {
  Pipe& pipe = pipes_[number];
  Queued& queued = pipe.at(pipe.next);
  const double rate = run_.costs[queued.statement].rate;
  const Burst burst = shared_.memory.Move(queued.transfer, pipe.free.time, number_, rate);
  pipe.free = shared_.history.After(pipe.free, burst.work, queued.statement, Cause::kWork);
  pipe.free = shared_.history.After(pipe.free, burst.delay, queued.statement, burst.cause);
  shared_.events += kEventsInBurst;
  CheckLimit(queued.statement);
  RequestOrComplete(number);
  return !pipe.in_transfer;
}

// Asks global memory for the next burst of a pipe's transfer, or completes its instruction.
void Core::RequestOrComplete(int number) {
  Pipe& pipe = pipes_[number];
  pipe.in_transfer = pipe.at(pipe.next).transfer.rows > 0;
  if (pipe.in_transfer) {
    shared_.requests.push({pipe.free.time, number_, number});
  } else {
    Complete(number);
  }
}

// An instruction's latency overlaps the work of those behind it. The pipe counts as busy until
// the end of it, as it does in the hardware's own counters.
void Core::Complete(int number) {
  Pipe& pipe = pipes_[number];
  const Queued& queued = pipe.at(pipe.next++);
  const double latency = run_.costs[queued.statement].latency;
  const Moment end = shared_.history.After(pipe.free, latency, queued.statement, Cause::kLatency);
  busy_[number] += std::max(0.0, end.time - std::max(queued.started.time, pipe.done.time));
  pipe.done = Later(pipe.done, end);
  if (run_.costs[queued.statement].work > 0) progress_ += shared_.weights[queued.statement];
  Record(queued.statement, queued.started.time, end.time);
}

// A wait or a barrier puts off `free`. A set or a signal goes out at `done`, and holds nothing up.
bool Core::Synchronise(int number, Moment& free, Moment done) {
  const Statement& statement = At(number);
  const auto& x = statement.operands;
  if (statement.opcode == Opcode::kSignalCore) return Signal(number, x[1].value.constant, done);
  if (statement.opcode == Opcode::kWaitCore) return AwaitSignal(x[0].value.constant, free);
  if (statement.opcode == Opcode::kPipeBarrier) {
    free = done;
    return true;
  }
  std::optional<Moment>& flag = flags_[int(x[0].word)][int(x[1].word)][x[2].value.constant];
  if (statement.opcode == Opcode::kSetFlag) {
    if (flag) Fail(number, "sets a raised flag");
    flag = done;
    return true;
  }
  if (!flag) return false;
  free = Later(free, *flag);
  flag.reset();
  return true;
}

bool Core::Signal(int statement, int id, Moment done) {
  const double latency = run_.hardware.core_flag_cycles;
  const Moment arrival = shared_.history.After(done, latency, statement, Cause::kSignal);
  for (int lane = 0; lane < 2; ++lane) {
    if (role_ && role_ != lane + 1) continue;
    auto& signals = (role_ ? links_[lane].to_cube : links_[lane].to_vector)[id];
    if (int(signals.size()) == shared_.program.core_flag_depth)
      Fail(statement, "overflows its flag");
    signals.push_back(arrival);
  }
  return true;
}

bool Core::AwaitSignal(int id, Moment& free) {
  auto take = [&](std::deque<Moment>& signals) {
    free = Later(free, signals.front());
    signals.pop_front();
  };
  if (role_) {
    auto& signals = links_[role_ - 1].to_vector[id];
    if (signals.empty()) return false;
    take(signals);
    return true;
  }
  if (links_[0].to_cube[id].empty() || links_[1].to_cube[id].empty()) return false;
  take(links_[0].to_cube[id]);
  take(links_[1].to_cube[id]);
  return true;
}

void Core::Record(int statement, double start, double end) {
  if (traced_ && end > start && run_.span_count < run_.max_spans) {
    run_.spans[run_.span_count++] = {role_, statement, start, end};
  }
}

void Core::Count(int statement) {
  ++run_.counts[statement];
  const bool is_queued = run_.costs[statement].work > 0;
  if (!is_queued) progress_ += shared_.weights[statement];
  ++shared_.events;
  CheckLimit(statement);
}

void Core::CheckLimit(int statement) const {
  if (shared_.events <= run_.max_events) return;
  Fail(statement, "is still running after " + std::to_string(run_.max_events) +
                      " events, the timing model's limit. Check that its loops end, or use "
                      "smaller shapes");
}

void Core::Fail(int statement, const std::string& fault) const {
  throw Fault(shared_.program, At(statement), fault);
}

}  // namespace ascend::timing
