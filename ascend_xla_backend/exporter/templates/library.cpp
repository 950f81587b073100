// Implements ascend_library.h.
#include "ascend_library.h"
#include "run.h"

// The constants are assembled into the library, since a compiler is slow to read a long array.
asm(R"(
  .pushsection .rodata
  .balign 64
  .global ascend_constants
  .hidden ascend_constants
ascend_constants:
  .incbin "constants.bin"
  .popsection
)");
extern "C" __attribute__((visibility("hidden"))) const uint8_t ascend_constants[];

#include "functions.h"

namespace {

constexpr uintptr_t kWorkspaceAlignment = 512;

thread_local const char* last_error = "";

// Returns what is wrong with a call, if anything.
const char* fault_in(uint32_t number, const AscendCall* call) {
  if (number >= kLibrary.function_count) return "the library has no function of that number";
  if (!call) return "the call is null";
  const AscendFunction& function = kLibrary.functions[number];
  if (call->rank >= kLibrary.ranks) return "the library has no rank of that number";
  if (kLibrary.constant_bytes && !call->constants) return "the constants are null";
  if (function.workspace_bytes && !call->workspace) return "the workspace is null";
  if (reinterpret_cast<uintptr_t>(call->workspace) % kWorkspaceAlignment) {
    return "the workspace is not aligned to 512 bytes";
  }
  for (uint32_t i = 0; i < function.array_count; ++i) {
    if (!call->arrays || (function.arrays[i].bytes && !call->arrays[i])) return "an array is null";
  }
  for (uint32_t i = 0; i < kLibrary.grouping_count; ++i) {
    if (!call->communicators || !call->communicators[i]) return "a communicator is null";
  }
  return nullptr;
}

}  // namespace

const AscendLibrary* ascend_library() { return &kLibrary; }

int ascend_launch(uint32_t function, const AscendCall* call) {
  if (const char* fault = fault_in(function, call)) {
    last_error = fault;
    return -1;
  }
  Run run(*call);
  kSteps[function](run);
  last_error = run.failed_call;
  return run.status;
}

const char* ascend_last_error() { return last_error; }
