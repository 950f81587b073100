// Runs each kernel once on mock intrinsics, with the assertions of Huawei's headers on.
// The mocks compute nothing, so the values that control a kernel come from a file.
#include <sys/mman.h>

#include "arrays.h"
#include "controls.h"

int main() {
  for (const ControlledKernel& kernel : kKernels) {
    std::vector<uint8_t*> arrays;
    for (const auto& [bytes, start] : kernel.arrays) {
      // Memory that is never touched costs nothing, so the weights may be of any size.
      constexpr int kUnreserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
      void* memory = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, kUnreserved, -1, 0);
      if (memory == MAP_FAILED) {
        fail(std::string("there is no memory for the arrays of ") + kernel.name + ".");
      }
      auto* array = static_cast<uint8_t*>(memory);
      if (start >= 0) std::ranges::copy(read_file("vectors/controls.bin", start, bytes), array);
      arrays.push_back(array);
    }
    std::printf("%s\n", kernel.name);
    std::fflush(stdout);  // so that a failed assertion follows its kernel's name
    kernel.launch(nullptr, 0, arrays.data());
    for (size_t i = 0; i < arrays.size(); ++i) munmap(arrays[i], kernel.arrays[i].bytes + 1);
  }
  std::puts("The device headers accepted every instruction. This mode computes no values.");
}
