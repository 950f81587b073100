// Runs the library's function on the test vectors, and compares its results with the emulator's.
// A file of vectors holds each rank's array, end to end.
#include <atomic>

#include "arguments.h"
#include "ranks.h"

namespace {

bool passes(Rank& rank, const std::string& folder) {
  const AscendLibrary& library = *ascend_library();
  const AscendFunction& function = library.functions[0];
  auto vector_of = [&](const AscendArray& array, const char* suffix) {
    return read_file(folder + "/" + array.name + suffix, rank.number * array.bytes, array.bytes);
  };

  std::vector<void*> arrays;
  for (uint32_t i = 0; i < function.array_count; ++i) {
    const AscendArray& array = function.arrays[i];
    arrays.push_back(rank.allocate(array.bytes, 0xff));
    if (array.is_read) rank.upload(arrays[i], vector_of(array, ".in.bin").data(), array.bytes);
  }
  rank.call(0, arrays);

  const std::string where = library.ranks > 1 ? " on rank " + std::to_string(rank.number) : "";
  bool passed = true;
  for (uint32_t i = 0; i < function.array_count; ++i) {
    if (!kComparisons[i].is_compared) continue;
    const AscendArray& array = function.arrays[i];
    const Bytes found = rank.download(arrays[i], array.bytes);
    const double error = error_between(found, vector_of(array, ".out.bin"), array.dtype);
    const double limit = kComparisons[i].tolerance;
    passed &= error <= limit;
    std::printf("%s%s: error %.2e, limit %.0e\n", array.name, where.c_str(), error, limit);
  }
  return passed;
}

}  // namespace

int main(int count, char** words) {
  const std::string folder = count > 1 ? words[1] : "vectors";
  std::atomic<int> failures = 0;
  on_each_rank([&](Rank& rank) { failures += !passes(rank, folder); });
  std::puts(failures ? "FAIL" : "PASS");
  return failures ? 1 : 0;
}
