#include "group.h"

#include <algorithm>
#include <limits>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace ascend {
namespace {

// Flushes subnormal floats to zero, as XLA does, so that results do not depend on the thread.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(Get()) { Set(saved_ | kBits); }
  ~FlushSubnormals() { Set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kBits = 0x8040;
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kBits = 1 << 24;
  static uint64_t Get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "The emulator builds for x86-64 and aarch64."
#endif
  const uint64_t saved_;
};

// Each core's memories. A thread keeps the bytes between launches, as a chip does.
std::array<std::vector<std::byte*>, 3> LayOutMemory(const Launch& launch) {
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  constexpr int64_t kSlack = 32 * 1024;  // the cube touches whole fractals
  thread_local std::array<std::vector<Line>, kWorkspace + 2> storage;
  auto take = [&](int slot, int memory) {
    const size_t lines = (launch.program.memories[memory].size + kSlack) / sizeof(Line);
    if (storage[slot].size() < lines) storage[slot].resize(lines);
    auto* bytes = reinterpret_cast<std::byte*>(storage[slot].data());
    if (launch.shuffled()) std::fill_n(bytes, lines * sizeof(Line), std::byte{0xff});  // NaN
    return bytes;
  };
  std::vector<std::byte*> memories;
  for (int memory = 0; memory <= kWorkspace; ++memory) memories.push_back(take(memory, memory));
  memories.insert(memories.end(), launch.arrays.begin(), launch.arrays.end());
  std::array all{memories, memories, memories};
  all[2][0] = take(kWorkspace + 1, 0);  // the second vector core's Unified Buffer
  return all;
}

struct Worker {
  Core* core;
  int pipe;

  bool Work(int64_t steps) const {
    int64_t done = 0;
    while (done < steps && core->Step(pipe)) ++done;
    return done > 0;
  }
};

void RunInOrder(const std::vector<Worker>& workers) {
  for (bool moved = true; moved;) {
    moved = false;
    for (const Worker& worker : workers) moved |= worker.Work(std::numeric_limits<int64_t>::max());
  }
}

// Round-robin would keep the pipes near program order, which hides most races. So a few workers
// at a time are starved: they move only when nothing else can.
void RunShuffled(std::vector<Worker> workers, std::mt19937_64& random) {
  for (bool moved = true; moved;) {
    if (random() % 8 == 0) std::shuffle(workers.begin(), workers.end(), random);
    const int64_t steps = int64_t{1} << random() % 6;
    moved = std::any_of(workers.begin(), workers.end(), [&](auto& w) { return w.Work(steps); });
  }
}

}  // namespace

void RunGroup(const Launch& launch, int group) {
  const FlushSubnormals flush;
  std::mt19937_64 random(uint64_t(launch.seed) * 64 + group);
  CoreFlags flags;
  const auto memories = LayOutMemory(launch);
  std::array<Core, 3> cores{Core(launch, group, Core::kCube, memories[0], flags, random),
                            Core(launch, group, 0, memories[1], flags, random),
                            Core(launch, group, 1, memories[2], flags, random)};
  std::vector<Worker> workers;
  for (Core& core : cores) {
    for (int pipe = 0; pipe < kPipes; ++pipe) workers.push_back({&core, pipe});
  }
  if (launch.shuffled()) {
    RunShuffled(workers, random);
  } else {
    RunInOrder(workers);
  }
  for (const Core& core : cores) core.CheckFinished();
}

}  // namespace ascend
