// KDA with its convolution, and latent attention, as XLA custom calls.
#include <cmath>
#include <cstring>

#include "kernels.h"
#include "threads.h"

namespace ling {
namespace {

using Floats2 = ffi::BufferR2<ffi::F32>;
using Floats3 = ffi::BufferR3<ffi::F32>;
using Floats4 = ffi::BufferR4<ffi::F32>;
using Table = ffi::BufferR2<ffi::S32>;

struct Row {
  int32_t start, length, position, slot;
};

// From a table with a line for each row.
struct Rows {
  std::vector<std::pair<int64_t, Row>> real;  // those that have tokens, with their numbers
  int64_t tokens = 0;
  bool are_inside = true;

  Rows(const Table& table, int64_t room) {
    for (int64_t number = 0; number < table.dimensions()[0]; ++number) {
      const Row row = reinterpret_cast<const Row*>(table.typed_data())[number];
      if (row.length <= 0) continue;
      are_inside &= row.start >= 0 && row.start <= room - row.length;
      tokens += row.length;
      real.emplace_back(number, row);
    }
  }

  bool FitSlots(int64_t slots) const {
    auto fits = [&](const auto& x) { return 0 <= x.second.slot && x.second.slot < slots; };
    return std::all_of(real.begin(), real.end(), fits);
  }

  template <class Buffer>
  void ClearPadding(const Buffer& out) const {
    if (tokens < out.dimensions()[0]) std::memset(out.typed_data(), 0, out.size_bytes());
  }
};

ffi::Error OutOfRange() { return ffi::Error::InvalidArgument("a row lies outside its arrays"); }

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

// Parts of a context were attended to apart. Each is weighed by its share of the whole softmax.
void Merge(const Kernels& kernels, const Attention& whole, const Attention* parts, int64_t count) {
  for (int64_t query = 0; query < whole.queries; ++query) {
    float peak = parts[0].log_sums[query], total = 0;
    for (int64_t i = 1; i < count; ++i) peak = std::max(peak, parts[i].log_sums[query]);
    for (int64_t i = 0; i < count; ++i) total += std::exp(parts[i].log_sums[query] - peak);
    const float log_sum = whole.log_sums[query] = peak + std::log(total);
    float* out = whole.out + query * whole.rank;
    std::fill_n(out, whole.rank, 0.0f);
    for (int64_t i = 0; i < count; ++i) {
      const float share = std::exp(parts[i].log_sums[query] - log_sum);
      kernels.add_scaled(parts[i].out + query * whole.rank, share, whole.rank, out);
    }
  }
}

constexpr int64_t kTileQueries = 4 * kPanel;
// A row with only one tile is cut along its context instead, in a way that depends on it alone.
constexpr int64_t kLeastPartKeys = 2 * kAttentionKeys, kMostParts = 64;

ffi::Error Attend(ffi::ThreadPool pool, Floats3 q, ffi::AnyBuffer pages, Table table,
                  Table page_table, ffi::Result<Floats3> out, ffi::Result<Floats2> log_sums,
                  float scale, int64_t ways) {
  const Kernels& kernels = ChosenKernels();
  const int64_t tokens = q.dimensions()[0], heads = q.dimensions()[1], width = q.dimensions()[2];
  const int64_t rank = out->dimensions()[2], page_size = pages.dimensions()[1];
  const Rows rows(table, tokens);
  if (!rows.are_inside) return OutOfRange();
  rows.ClearPadding(*out);
  rows.ClearPadding(*log_sums);

  struct Split {
    Attention whole;
    int64_t first_task, parts;
  };
  std::vector<Attention> tasks;
  std::vector<Split> splits;
  int64_t work = 0, kept = 0;
  for (const auto& [number, row] : rows.real) {
    const int32_t* own = page_table.typed_data() + number * page_table.dimensions()[1];
    const int64_t used =
        CeilDiv(KeysBefore(int64_t(row.position) + row.length, page_size, ways), page_size);
    auto is_outside = [&](int32_t page) { return page < 0 || page >= pages.dimensions()[0]; };
    if (used > page_table.dimensions()[1] || std::any_of(own, own + used, is_outside)) {
      return OutOfRange();
    }
    const int64_t queries = row.length * heads;
    for (int64_t first = (queries - 1) / kTileQueries * kTileQueries; first >= 0;
         first -= kTileQueries) {
      const int64_t place = row.start * heads + first,
                    count = std::min(kTileQueries, queries - first);
      const int64_t context =
          KeysBefore(row.position + CeilDiv(first + count, heads), page_size, ways);
      const Attention tile{q.typed_data() + place * width,
                           static_cast<const char*>(pages.untyped_data()),
                           own,
                           out->typed_data() + place * rank,
                           log_sums->typed_data() + place,
                           count,
                           heads,
                           first,
                           row.position,
                           0,
                           context,
                           page_size,
                           ways,
                           width,
                           rank,
                           scale,
                           pages.element_type() != ffi::F32};
      work += count * context * (width + rank);
      const int64_t parts =
          queries > kTileQueries ? 1 : std::clamp<int64_t>(context / kLeastPartKeys, 1, kMostParts);
      if (parts > 1) splits.push_back({tile, int64_t(tasks.size()), parts});
      const int64_t blocks = CeilDiv(context, kAttentionKeys);
      for (int64_t part = 0; part < parts; ++part) {
        Attention& task = tasks.emplace_back(tile);
        task.first_key = blocks * part / parts * kAttentionKeys;
        task.last_key = std::min(context, blocks * (part + 1) / parts * kAttentionKeys);
      }
      kept += parts > 1 ? parts * count * (rank + 1) : 0;
    }
  }
  float* partial = Scratch<Use::kCall>(kept);
  for (const Split& split : splits) {
    for (int64_t part = 0; part < split.parts; ++part) {
      Attention& task = tasks[split.first_task + part];
      task.out = partial;
      task.log_sums = task.out + task.queries * rank;
      partial = task.log_sums + task.queries;
    }
  }

  const int64_t scratch = kAttentionKeys * (2 * kPanel + width) + kTileQueries * (width + rank + 3);
  auto attend = [&](int64_t i) { kernels.attend(tasks[i], Scratch<Use::kTask>(scratch)); };
  auto merge = [&](int64_t i) {
    Merge(kernels, splits[i].whole, &tasks[splits[i].first_task], splits[i].parts);
  };
  return Team::Run(pool, work, {{int64_t(tasks.size()), attend}, {int64_t(splits.size()), merge}});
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

XLA_FFI_DEFINE_HANDLER_SYMBOL(LingAttend, kGuarded<Attend>,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats3>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Table>()
                                  .Arg<Table>()
                                  .Ret<Floats3>()
                                  .Ret<Floats2>()
                                  .Attr<float>("scale")
                                  .Attr<int64_t>("ways"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(LingProjectHeads, kGuarded<ProjectHeads>,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats3>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<Floats3>()
                                  .Attr<int64_t>("first_row")
                                  .Attr<bool>("sums_rows"));

#pragma GCC visibility pop
