// Runs each kernel once on mock intrinsics, with the assertions of Huawei's headers on.
// The mocks compute nothing, so the values that control a kernel come from a file.
#include "arrays.h"
#include "controls.h"

int main() {
  for (const ControlledKernel& kernel : kKernels) {
    std::vector<uint8_t*> arrays;
    for (const auto& [bytes, start] : kernel.arrays) {
      // Memory that is never touched costs nothing, so the weights may be of any size.
      auto* array = static_cast<uint8_t*>(std::calloc(bytes + 1, 1));
      if (!array) fail(std::string("there is no memory for the arrays of ") + kernel.name + ".");
      if (start >= 0) std::ranges::copy(read_file("vectors/controls.bin", start, bytes), array);
      arrays.push_back(array);
    }
    std::printf("%s\n", kernel.name);
    std::fflush(stdout);  // so that a failed assertion follows its kernel's name
    kernel.launch(nullptr, 0, arrays.data());
    std::ranges::for_each(arrays, std::free);
  }
  std::puts("The device headers accepted every instruction. This mode computes no values.");
}
