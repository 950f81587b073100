// What the stand-in's compiler puts before a source: its own form of `kernel<<<...>>>(...)`.
#pragma once

#include <stdint.h>

namespace stand_in {

struct Argument {
  const char* name;
  uint64_t bytes;
  bool is_result;
  bool controls_time;
};

// A Program, as program/encode.py gives it to the emulator. Its last argument is the workspace.
struct Kernel {
  const char* name;
  const char* digest;
  uint32_t groups;
  uint32_t argument_count;
  const Argument* arguments;
  // The emulator's arrays, as places in `arguments`: the constants, the operands and the results.
  uint32_t operand_count, array_count;
  const uint32_t* arrays;
  uint64_t word_count;
  const int64_t* words;
  const char* strings;
  const char* text;
};

// Like the real one, it returns nothing. A bad launch shows at the next synchronisation.
void Launch(const Kernel& kernel, uint32_t groups, void* stream, uint64_t flags,
            uint8_t* const* pointers, uint32_t count);

template <class Signature>
struct Launcher;

// It takes the kernel's own parameters, so a call that does not fit them does not compile.
template <class... Pointers>
struct Launcher<void(uint64_t, Pointers...)> {
  Launcher(const Kernel& kernel, uint32_t groups, void* stream)
      : kernel(kernel), groups(groups), stream(stream) {}

  void operator()(uint64_t flags, Pointers... pointers) const {
    uint8_t* const all[] = {pointers...};
    Launch(kernel, groups, stream, flags, all, sizeof...(Pointers));
  }

  const Kernel& kernel;
  uint32_t groups;
  void* stream;
};

}  // namespace stand_in

// The second macro expands a kernel's name before it is pasted.
#define LAUNCH(kernel, groups, stream) STAND_IN_LAUNCH(kernel, groups, stream)
#define STAND_IN_LAUNCH(kernel, groups, stream) \
  ::stand_in::Launcher<decltype(kernel)>(::stand_in::kernel_##kernel, groups, stream)
