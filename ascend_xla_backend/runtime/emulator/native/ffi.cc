// The emulator as an XLA custom call. Core groups are shared out over XLA's thread pool.
#include "xla/ffi/api/ffi.h"

#include <map>
#include <mutex>

#include "launch.h"

namespace ascend {
namespace {

namespace ffi = xla::ffi;

std::mutex counts_mutex;
std::map<std::pair<std::string, std::string>, int64_t> launch_counts;  // by kernel and chip

ffi::Error Emulate(ffi::ThreadPool pool, ffi::BufferR0<ffi::S32> seed, ffi::RemainingArgs arguments,
                   ffi::RemainingRets returns, ffi::Span<const int64_t> words,
                   std::string_view strings, std::string_view fault_tag, int64_t vector_bits) try {
  std::vector<std::byte*> operands;
  for (size_t i = 0; i < arguments.size(); ++i) {
    operands.push_back(static_cast<std::byte*>(arguments.get<ffi::AnyBuffer>(i)->untyped_data()));
  }
  std::vector<ResultArray> results;
  for (size_t i = 0; i < returns.size(); ++i) {
    const ffi::AnyBuffer result = **returns.get<ffi::AnyBuffer>(i);
    results.push_back({static_cast<std::byte*>(result.untyped_data()), result.size_bytes()});
  }
  const Program program = Decode(words.begin(), strings);
  {
    const std::lock_guard lock(counts_mutex);
    ++launch_counts[{std::string(program.name), std::string(program.chip)}];
  }
  const Helpers helpers{pool.num_threads() - 1, [&](auto job) { pool.Schedule(std::move(job)); }};
  const std::string fault =
      RunLaunch(program, operands, results, *seed.typed_data(), vector_bits, helpers);
  if (fault.empty()) return ffi::Error::Success();
  return ffi::Error::InvalidArgument(std::string(fault_tag) + fault);
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

}  // namespace
}  // namespace ascend

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(AscendEmulate, ascend::Emulate,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::BufferR0<xla::ffi::S32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<xla::ffi::Span<const int64_t>>("words")
                                  .Attr<std::string_view>("strings")
                                  .Attr<std::string_view>("fault_tag")
                                  .Attr<int64_t>("vector_bits"));

// Returns three lines for each Program that has run: its name, its chip and its count of launches.
extern "C" const char* AscendLaunchCounts() {
  thread_local std::string text;
  text.clear();
  const std::lock_guard lock(ascend::counts_mutex);
  for (auto& [key, count] : ascend::launch_counts) {
    text += key.first + "\n" + key.second + "\n" + std::to_string(count) + "\n";
  }
  return text.c_str();
}

#pragma GCC visibility pop
