// The timing model's entry point: every core of a launch, against one global memory.
#include <algorithm>
#include <cstring>
#include <optional>
#include <string>

#include "sampler.h"
#include "timed_core.h"

namespace ascend::timing {
namespace {

void Reset(const Program& program, Run& run) {
  const size_t statements = program.cube.size() + program.vector.size();
  run.hbm_busy = run.l2_read_busy = run.l2_write_busy = 0;
  run.written_back = run.last_group = run.span_count = 0;
  run.scale = 1;
  std::fill_n(run.busy, program.groups * kCoresInGroup * kPipes, 0);
  std::fill_n(run.counts, statements, 0);
  std::fill_n(run.guesses, statements, 0);
  for (size_t i = 0; i + kWorkspace < program.memories.size(); ++i) {
    run.arrays[i].read = run.arrays[i].written = run.arrays[i].fetched = 0;
  }
}

// Returns the end of the last core. Stops early if `history` has all that it asked for.
Moment Simulate(const Program& program, Run& run, History& history) {
  Reset(program, run);
  std::optional<L2Cache> cold;
  L2Cache& l2 = run.l2 ? *run.l2 : cold.emplace(run.hardware.l2_bytes);
  Shared shared{program, run, history, {run, l2}, WeighStatements(program, run)};
  Sampler sampler(shared);
  std::vector<Link> links(2 * program.groups);
  std::deque<Core> cores;
  for (int number = 0; number < program.groups * kCoresInGroup; ++number) {
    cores.emplace_back(shared, number, &links[number / kCoresInGroup * 2]);
  }
  // Goes round a group from one of its cores, until all three are stuck.
  auto advance = [&](int number) {
    const int first = number - number % kCoresInGroup;
    for (int stuck = 0; stuck < kCoresInGroup; ++number) {
      stuck = cores[first + number % kCoresInGroup].Advance() ? 1 : stuck + 1;
    }
  };
  for (int group = 0; group < program.groups; ++group) advance(group * kCoresInGroup);
  while (!shared.requests.empty()) {
    if (history.IsFull()) return {};
    const Request request = shared.requests.top();
    run.events = shared.events;
    if (const auto estimate = sampler.Extrapolate(cores, request.time)) {
      run.scale = estimate->scale;
      return {estimate->cycles};
    }
    shared.requests.pop();
    if (cores[request.core].Serve(request.pipe)) advance(request.core);
  }
  run.events = shared.events;
  Moment last;
  for (size_t number = 0; number < cores.size(); ++number) {
    const Moment end = cores[number].Finish();
    if (end.time <= last.time) continue;
    last = end;
    run.last_group = number / kCoresInGroup;
  }
  return last;
}

// Finds the critical path a window at a time, from its end.
void AttributePath(const Program& program, const Run& run, int64_t step) {
  const size_t statements = program.cube.size() + program.vector.size();
  std::vector<double> busy(program.groups * kCoresInGroup * kPipes);
  std::vector<int64_t> counts(statements), guesses(statements);
  std::vector<Array> arrays(run.arrays, run.arrays + program.memories.size() - kWorkspace);
  Run replay = run;  // with outputs of its own, since it stops part of the way through
  replay.busy = busy.data();
  replay.counts = counts.data();
  replay.guesses = guesses.data();
  replay.arrays = arrays.data();
  replay.spans = nullptr;
  while (step >= 0) {
    History history(step, run.path_window);
    Simulate(program, replay, history);
    step = history.Attribute(run.path);
  }
}

}  // namespace
}  // namespace ascend::timing

// Returns null, or what went wrong.
extern "C" [[gnu::visibility("default")]] const char* AscendSimulate(ascend::timing::Run* run) try {
  using namespace ascend::timing;
  const ascend::Program program = ascend::Decode(run->words, run->strings);
  History history;
  const Moment end = Simulate(program, *run, history);
  run->cycles = end.time;
  // A launch's readers do not slow those of the next.
  if (run->l2) run->l2->epoch += end.time + 2 * run->hardware.l2_sharing_cycles;
  if (run->path) AttributePath(program, *run, end.step);
  return nullptr;
} catch (const std::exception& error) {
  thread_local std::string message;
  message = error.what();
  return message.c_str();
}

// An L2 cache that outlasts a launch.

extern "C" [[gnu::visibility("default")]] ascend::timing::L2Cache* AscendNewL2(int64_t bytes) {
  return new ascend::timing::L2Cache(bytes);
}

extern "C" [[gnu::visibility("default")]] void AscendDeleteL2(ascend::timing::L2Cache* l2) {
  delete l2;
}

extern "C" [[gnu::visibility("default")]] void AscendInvalidateL2(ascend::timing::L2Cache* l2,
                                                                  int64_t start, int64_t end) {
  using ascend::timing::kLineBytes;
  l2->Invalidate(start / kLineBytes, (end + kLineBytes - 1) / kLineBytes);
}
