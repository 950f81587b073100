// KDA with its convolution, and latent attention's products by head, as XLA custom calls.
#include "kernels.h"
#include "rows.h"
#include "threads.h"

namespace ling {
namespace {

ffi::Error Convolve(ffi::ThreadPool pool, Floats2 x, Floats2 taps, Table table,
                    Floats3 /* the pool, as it is aliased */, ffi::Result<Floats2> out,
                    ffi::Result<Floats3> histories) {
  constexpr int64_t kChannels = 512;  // in a task
  const Kernels& kernels = ChosenKernels();
  const int64_t channels = x.dimensions()[1], reach = histories->dimensions()[1];
  const Rows rows(table, x.dimensions()[0]);
  if (!rows.are_inside || !rows.FitSlots(histories->dimensions()[0])) return OutOfRange();
  rows.ClearPadding(*out);
  const int64_t parts = CeilDiv(channels, kChannels);
  auto run = [&](int64_t task) {
    const Row row = rows.real[task / parts].second;
    const int64_t first = task % parts * kChannels, place = row.start * channels + first;
    kernels.convolve({x.typed_data() + place, taps.typed_data() + first,
                      histories->typed_data() + row.slot * reach * channels + first,
                      out->typed_data() + place, row.length, reach,
                      std::min(kChannels, channels - first), channels, row.position == 0});
  };
  return Team::Run(pool, 16 * rows.tokens * channels, {{int64_t(rows.real.size()) * parts, run}});
}

ffi::Error Kda(ffi::ThreadPool pool, Floats3 q, Floats3 k, Floats3 v, Floats3 g, Floats2 beta,
               Table table, Floats4 /* the pool, as it is aliased */, ffi::Result<Floats3> out,
               ffi::Result<Floats4> states) {
  const Kernels& kernels = ChosenKernels();
  const int64_t tokens = q.dimensions()[0], heads = q.dimensions()[1];
  const int64_t key = q.dimensions()[2], value = v.dimensions()[2];
  const Rows rows(table, tokens);
  if (!rows.are_inside || !rows.FitSlots(states->dimensions()[0])) return OutOfRange();
  rows.ClearPadding(*out);

  auto run = [&](int64_t task) {
    const Row row = rows.real[task / heads].second;
    const int64_t head = task % heads, place = row.start * heads + head;
    kernels.delta_rule(
        {q.typed_data() + place * key, k.typed_data() + place * key, v.typed_data() + place * value,
         g.typed_data() + place * key, beta.typed_data() + place,
         states->typed_data() + (row.slot * heads + head) * key * value,
         out->typed_data() + place * value, row.length, heads, key, value, row.position == 0},
        Scratch<Use::kTask>(key * (64 + 3 * (kDeltaTokens + 1))));
  };
  return Team::Run(pool, 4 * rows.tokens * heads * key * value,
                   {{int64_t(rows.real.size()) * heads, run}});
}

// Each head's vectors times its own part of `matrices` [heads, rows, columns], from `first_row` on.
ffi::Error ProjectHeads(ffi::ThreadPool pool, Floats3 x, ffi::AnyBuffer matrices,
                        ffi::Result<Floats3> out, int64_t first_row, bool sums_rows) {
  const Kernels& kernels = ChosenKernels();
  constexpr int64_t kRows = 32;  // in a task, where each gives an output of its own
  const int64_t heads = x.dimensions()[1], inputs = x.dimensions()[2];
  const int64_t outputs = out->dimensions()[2], parts = sums_rows ? 1 : CeilDiv(outputs, kRows);
  const int64_t columns = matrices.dimensions()[2], size = ByteWidth(matrices.element_type());
  const int64_t tokens = RowsInUse(x.typed_data(), x.dimensions()[0], heads * inputs);
  float* const results = out->typed_data();
  std::fill(results + tokens * heads * outputs, results + out->element_count(), 0.0f);
  auto run = [&](int64_t task) {
    const int64_t head = task / parts, first = task % parts * kRows;
    const int64_t rows = sums_rows ? inputs : std::min(kRows, outputs - first);
    const char* matrix = static_cast<const char*>(matrices.untyped_data()) +
                         (head * matrices.dimensions()[1] + first_row + first) * columns * size;
    for (int64_t place = head; place < tokens * heads; place += heads) {
      kernels.vector_product({matrix, x.typed_data() + place * inputs,
                              results + place * outputs + first, rows, columns, size == 2,
                              sums_rows});
    }
  };
  return Team::Run(pool, 2 * tokens * heads * inputs * outputs, {{heads * parts, run}});
}

}  // namespace
}  // namespace ling

#pragma GCC visibility push(default)

using namespace ling;

XLA_FFI_DEFINE_HANDLER_SYMBOL(LingConvolve, kGuarded<Convolve>,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats2>()
                                  .Arg<Floats2>()
                                  .Arg<Table>()
                                  .Arg<Floats3>()
                                  .Ret<Floats2>()
                                  .Ret<Floats3>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(LingKda, kGuarded<Kda>,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats3>()
                                  .Arg<Floats3>()
                                  .Arg<Floats3>()
                                  .Arg<Floats3>()
                                  .Arg<Floats2>()
                                  .Arg<Table>()
                                  .Arg<Floats4>()
                                  .Ret<Floats3>()
                                  .Ret<Floats4>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(LingProjectHeads, kGuarded<ProjectHeads>,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats3>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<Floats3>()
                                  .Attr<int64_t>("first_row")
                                  .Attr<bool>("sums_rows"));

#pragma GCC visibility pop
