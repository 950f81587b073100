#include "print.h"

#include <atomic>
#include <string>

namespace ascend {
namespace {

// Returns whether the header describes the record.
using Printer = bool (*)(const char* header, size_t header_size, const char* record,
                         size_t record_size);
std::atomic<Printer> printer;  // set before a launch

std::string BytesOf(const Argument& window) {
  const int size = SizeOf(window.dtype);
  std::string bytes;
  for (int64_t row = 0; window.data && row < window.rows; ++row) {
    bytes.append(window.Row<char>(row * size), window.columns * size);
  }
  return bytes;
}

}  // namespace

void Print(const Argument& header, const Argument& record) {
  const std::string text = BytesOf(header), words = BytesOf(record);
  if (!printer.load()(text.data(), text.size(), words.data(), words.size())) {
    throw InstructionFault("has a format that does not fit its values");
  }
}

}  // namespace ascend

extern "C" [[gnu::visibility("default")]] void AscendSetPrinter(ascend::Printer printer) {
  ascend::printer = printer;
}
