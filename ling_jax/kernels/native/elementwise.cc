// RMS normalisation and RoPE's rotation, as XLA custom calls.
#include "kernels.h"
#include "rows.h"
#include "threads.h"

namespace ling {
namespace {

// Calls `run` with the number of each of `rows` rows, which have `size` values each.
template <class Function>
ffi::Error ForEachRow(ffi::ThreadPool& pool, int64_t rows, int64_t size, Function run) {
  constexpr int64_t kValuesInTask = 16 * 1024;
  const int64_t rows_in_task = CeilDiv(kValuesInTask, size);
  auto run_task = [&](int64_t task) {
    const int64_t last = std::min(rows, (task + 1) * rows_in_task);
    for (int64_t row = task * rows_in_task; row < last; ++row) run(row);
  };
  if (rows > rows_in_task) {
    return Team::Run(pool, 4 * rows * size, {{CeilDiv(rows, rows_in_task), run_task}});
  }
  run_task(0);
  return ffi::Error::Success();
}

ffi::Error RmsNorm(ffi::ThreadPool pool, Floats2 x, ffi::BufferR1<ffi::F32> weight,
                   ffi::Result<Floats2> out, float epsilon) {
  const Kernels& kernels = ChosenKernels();
  const int64_t size = x.dimensions()[1];
  return ForEachRow(pool, x.dimensions()[0], size, [&](int64_t row) {
    kernels.rms_norm(x.typed_data() + row * size, weight.typed_data(), epsilon, size,
                     out->typed_data() + row * size);
  });
}

ffi::Error Rotate(ffi::ThreadPool pool, Floats3 x, Floats2 cos, Floats2 sin,
                  ffi::Result<Floats3> out, bool interleaved) {
  const Kernels& kernels = ChosenKernels();
  const int64_t heads = x.dimensions()[1], pairs = cos.dimensions()[1], size = 2 * heads * pairs;
  return ForEachRow(pool, x.dimensions()[0], size, [&](int64_t token) {
    kernels.rotate({x.typed_data() + token * size, cos.typed_data() + token * pairs,
                    sin.typed_data() + token * pairs, out->typed_data() + token * size, heads,
                    pairs, interleaved});
  });
}

}  // namespace
}  // namespace ling

#pragma GCC visibility push(default)

using namespace ling;

XLA_FFI_DEFINE_HANDLER_SYMBOL(LingRmsNorm, kGuarded<RmsNorm>,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats2>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Ret<Floats2>()
                                  .Attr<float>("epsilon"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(LingRotate, kGuarded<Rotate>,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats3>()
                                  .Arg<Floats2>()
                                  .Arg<Floats2>()
                                  .Ret<Floats3>()
                                  .Attr<bool>("interleaved"));

#pragma GCC visibility pop
