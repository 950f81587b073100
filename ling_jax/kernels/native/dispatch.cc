// Chooses the instruction set at run time.
#include <atomic>
#include <iterator>

#include "kernels.h"

namespace ling {

extern const Kernels portable, avx2, avx512, avx512_vnni, avx512_bf16;

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  bool is_supported;
};

#ifdef __x86_64__
const bool kHasAvx2 =
    (__builtin_cpu_init(), __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
#endif

#ifdef LING_SIMULATED
const bool kHasAvx512 = kHasAvx2, kHasVnni = kHasAvx2, kHasBf16 = kHasAvx2;
#elif defined(__x86_64__)
const bool kHasAvx512 = kHasAvx2 && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
const bool kHasVnni = kHasAvx512 && __builtin_cpu_supports("avx512vnni");
const bool kHasBf16 = kHasVnni && __builtin_cpu_supports("avx512bf16");
#endif

const InstructionSet kSets[] = {
    {"portable", &portable, true},
#ifdef __x86_64__
    {"avx2", &avx2, kHasAvx2},
    {"avx512", &avx512, kHasAvx512},
    {"avx512_vnni", &avx512_vnni, kHasVnni},
    {"avx512_bf16", &avx512_bf16, kHasBf16},
#endif
};

const Kernels* Fastest() {
  const InstructionSet* set = std::end(kSets) - 1;
  while (!set->is_supported) --set;
  return set->kernels;
}

std::atomic<const Kernels*> chosen = Fastest();

}  // namespace

const Kernels& ChosenKernels() { return *chosen; }

}  // namespace ling

#pragma GCC visibility push(default)

// Those that this processor has, from the slowest. Null past the last.
extern "C" const char* LingInstructionSet(unsigned number) {
  const bool exists = number < std::size(ling::kSets) && ling::kSets[number].is_supported;
  return exists ? ling::kSets[number].name : nullptr;
}

extern "C" void LingChooseInstructionSet(unsigned number) {
  if (LingInstructionSet(number)) ling::chosen = ling::kSets[number].kernels;
}

extern "C" void LingQuantise(ling::Format format, const void* values, bool is_bfloat16,
                             int64_t groups, uint8_t* data, uint16_t* scales) {
  ling::ChosenKernels().quantise(format, values, is_bfloat16, groups, data, scales);
}

extern "C" const char* LingSourceDigest() { return SOURCE_DIGEST; }

#pragma GCC visibility pop
