// Launches, which run on the emulator.
#include <stand_in_launch.h>

#include <cstring>

#include "clock.h"
#include "memory.h"
#include "stream.h"

// The emulator's interface, from runtime/emulator/native.
extern "C" {
void* AscendLoad(const int64_t* words, const char* strings, int64_t operands);
const char* AscendLaunch(const void* loaded, std::byte* const* arrays, int64_t seed);
void AscendSetPrinter(bool (*printer)(const char*, size_t, const char*, size_t));
}

namespace stand_in {
namespace {

constexpr int64_t kInProgramOrder = -1;  // the emulator's seed
constexpr size_t kCorruptedBytes = 64;
constexpr size_t kMemoryCountWord = 5;  // Each memory's name and size follow, the arrays last.

// Gives the emulator each array's real size, so that it faults on any access past that.
const void* Load(const Kernel& kernel, const std::vector<Span>& spans) {
  static auto& loaded = *new std::map<std::pair<std::string, std::vector<size_t>>, const void*>;
  std::vector<size_t> sizes;
  for (uint32_t i = 0; i < kernel.array_count; ++i) sizes.push_back(spans[kernel.arrays[i]].size());
  const void*& program = loaded[{kernel.digest, sizes}];
  if (!program) {
    AscendSetPrinter([](const char*, size_t, const char*, size_t) { return true; });
    std::vector<int64_t> words(kernel.words, kernel.words + kernel.word_count);
    const size_t first_array = words[kMemoryCountWord] - sizes.size();
    for (size_t i = 0; i < sizes.size(); ++i) {
      words[kMemoryCountWord + 2 * (first_array + i + 1)] = sizes[i];
    }
    program = AscendLoad(words.data(), kernel.strings, kernel.operand_count);
  }
  return program;
}

// Flips a bit that is high in the exponent of every float type, and in every integer type.
void Corrupt(const Span& result) {
  for (size_t i = 0; i < std::min(result.size(), kCorruptedBytes); ++i) {
    result.data()[i] ^= std::byte{0x40};
  }
}

void Emulate(const Kernel& kernel, const std::vector<Span>& spans) {
  const void* program = Load(kernel, spans);
  const Unlocked unlocked;
  // The emulator has a workspace of its own. On a card, this one would lose what it holds.
  if (spans.back().size()) FillWithGarbage(spans.back().data(), spans.back().size());
  std::vector<std::byte*> arrays;
  for (uint32_t i = 0; i < kernel.array_count; ++i)
    arrays.push_back(spans[kernel.arrays[i]].data());
  if (const char* fault = AscendLaunch(program, arrays.data(), kInProgramOrder)) {
    throw Failure{ACL_ERROR_RT_AICORE_EXCEPTION, fault};
  }
}

struct QueuedLaunch {
  const Kernel& kernel;
  std::vector<uint8_t*> pointers;

  std::vector<Span> Check(int device) const {
    std::vector<Span> spans;
    for (size_t i = 0; i < pointers.size(); ++i) {
      const Argument& argument = kernel.arguments[i];
      const bool may_be_short = Number("short_arrays") && i + 1 < pointers.size();
      const size_t size = may_be_short ? Available(pointers[i], argument.bytes) : argument.bytes;
      spans.push_back(Resolve(pointers[i], size, device, argument.name));
    }
    return spans;
  }

  void operator()(Stream& stream) const {
    const std::vector<Span> spans = Check(stream.device);
    Count("launches");
    stream.MeetInjections(kernel.name);
    const auto modelled_us = ModelledTime(stream.device, kernel, pointers, spans);
    const Clock::time_point start = Clock::now();
    if (Number("computes")) Emulate(kernel, spans);
    const std::chrono::duration<double, std::micro> elapsed = Clock::now() - start;
    Devices()[stream.device].time_us += modelled_us.value_or(elapsed.count());
    Check(stream.device);  // The host may have freed an array meanwhile.
    if (!Strike("corrupt", kernel.name, stream.device)) return;
    for (size_t i = 0; i < spans.size(); ++i) {
      if (kernel.arguments[i].is_result) Corrupt(spans[i]);
    }
  }
};

void RequireFit(const Kernel& kernel, uint32_t groups, uint64_t flags, uint32_t count) {
  Require(count == kernel.argument_count, "the launch has the wrong number of arrays");
  Require(groups == kernel.groups, "the launch has the wrong number of groups");
  Require(groups <= Number("cube_cores"), "the launch needs more cores than the device has");
  Require(flags == SyncAddress(CurrentDevice().id), "`flags` is not this device's sync address");
}

}  // namespace

void Launch(const Kernel& kernel, uint32_t groups, void* handle, uint64_t flags,
            uint8_t* const* pointers, uint32_t count) {
  const int code = Call("LAUNCH", [&] {
    const auto stream = FindStream(handle);
    RequireFit(kernel, groups, flags, count);
    const QueuedLaunch launch{kernel, {pointers, pointers + count}};
    stream->Submit({kernel.name, ACL_ERROR_RT_AICORE_EXCEPTION, launch});
  });
  const std::lock_guard lock(TheLock());
  const int device = CurrentDeviceOrNone();
  if (code && device >= 0) Devices()[device].fault = Failure{code, RecentError()};
}

}  // namespace stand_in
