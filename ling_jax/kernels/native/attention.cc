// Paged attention as an XLA custom call. It cuts a step into tasks for the kernels of attention.h.
#include <cmath>

#include "kernels.h"
#include "rows.h"
#include "threads.h"

namespace ling {
namespace {

constexpr int64_t kTileQueries = 4 * kPanel;
// A sequence with only one tile for each key-value head is split along its context instead. The
// splits depend on that sequence alone, so its result does not depend on the rest of the batch.
constexpr int64_t kLeastSplitKeys = 2 * kAttentionKeys, kLeastSplitElements = 32 * 1024;
constexpr int64_t kMostSplits = 64;  // of all a sequence's key-value heads together

// The tasks of one call.
class Plan {
 public:
  // Adds the tiles of `whole`, which has all the queries of one sequence and key-value head.
  void Add(const Attention& whole, int64_t kv_heads) {
    // The later tiles see more keys, so they go first and the short ones even out the threads.
    for (int64_t tile = CeilDiv(whole.queries, kTileQueries) - 1; tile >= 0; --tile) {
      Attention task = whole;
      task.first_query = tile * kTileQueries;
      task.queries = std::min(kTileQueries, whole.queries - task.first_query);
      const int64_t tokens = CeilDiv(task.first_query + task.queries, task.group);
      task.last_key = KeysBefore(task.position + tokens, task.page_size, task.ways);
      work_ += task.queries * task.last_key * (task.width + task.rank);
      const int64_t least = std::max(kLeastSplitKeys, kLeastSplitElements / EntryWidth(task));
      const int64_t splits = std::min(task.last_key / least, kMostSplits / kv_heads);
      whole.queries <= kTileQueries&& splits > 1 ? AddSplits(task, splits) : tasks_.push_back(task);
    }
  }

  ffi::Error Run(ffi::ThreadPool& pool) {
    const Kernels& kernels = ChosenKernels();
    PlacePartialResults();
    auto attend = [&](int64_t i) {
      const Attention& task = tasks_[i];
      const int64_t block = kAttentionKeys * (2 * kPanel + EntryWidth(task));
      const int64_t panels = kTileQueries * (task.width + task.rank + 3);
      kernels.attend(task, Scratch<Use::kTask>(block + panels));
    };
    auto merge = [&](int64_t i) { Merge(kernels, split_tiles_[i]); };
    return Team::Run(pool, work_,
                     {{int64_t(tasks_.size()), attend}, {int64_t(split_tiles_.size()), merge}});
  }

 private:
  struct SplitTile {
    Attention whole;
    int64_t first_task, splits;
  };

  void AddSplits(const Attention& tile, int64_t splits) {
    split_tiles_.push_back({tile, int64_t(tasks_.size()), splits});
    const int64_t blocks = CeilDiv(tile.last_key, kAttentionKeys);
    for (int64_t split = 0; split < splits; ++split) {
      Attention& task = tasks_.emplace_back(tile);
      task.first_key = blocks * split / splits * kAttentionKeys;
      task.last_key = std::min(tile.last_key, blocks * (split + 1) / splits * kAttentionKeys);
    }
    partial_floats_ += splits * tile.queries * (tile.rank + 1);
  }

  // Sends each split's result to scratch memory, with its queries side by side.
  void PlacePartialResults() {
    float* next = Scratch<Use::kCall>(partial_floats_);
    for (const SplitTile& tile : split_tiles_) {
      for (int64_t split = 0; split < tile.splits; ++split) {
        Attention& task = tasks_[tile.first_task + split];
        task.out_heads = task.group;
        task.out = next;
        task.log_sums = task.out + task.queries * task.rank;
        next = task.log_sums + task.queries;
      }
    }
  }

  // Weighs each split's result by its share of the whole softmax.
  void Merge(const Kernels& kernels, const SplitTile& tile) const {
    const Attention &whole = tile.whole, *const splits = &tasks_[tile.first_task];
    for (int64_t query = 0; query < whole.queries; ++query) {
      float peak = splits[0].log_sums[query], total = 0;
      for (int64_t i = 1; i < tile.splits; ++i) peak = std::max(peak, splits[i].log_sums[query]);
      for (int64_t i = 0; i < tile.splits; ++i) total += std::exp(splits[i].log_sums[query] - peak);
      const int64_t place = PlaceOf(whole, query, whole.out_heads);
      const float log_sum = whole.log_sums[place] = peak + std::log(total);
      float* out = whole.out + place * whole.rank;
      std::fill_n(out, whole.rank, 0.0f);
      for (int64_t i = 0; i < tile.splits; ++i) {
        const float share = std::exp(splits[i].log_sums[query] - log_sum);
        kernels.add_scaled(splits[i].out + query * whole.rank, share, whole.rank, out);
      }
    }
  }

  std::vector<Attention> tasks_;
  std::vector<SplitTile> split_tiles_;
  int64_t work_ = 0, partial_floats_ = 0;
};

// `pages` is [pages, page_size, kv_heads, channels], or lacks the third axis.
ffi::Error Attend(ffi::ThreadPool pool, Floats3 q, ffi::AnyBuffer pages, Table table,
                  Table page_table, ffi::Result<Floats3> out, ffi::Result<Floats2> log_sums,
                  int64_t value_start, float scale, int64_t ways, bool is_narrow) {
  const Rows rows(table, q.dimensions()[0]);
  if (!rows.are_inside) return OutOfRange();
  rows.ClearPadding(*out);
  rows.ClearPadding(*log_sums);

  const auto pool_shape = pages.dimensions();
  const int64_t kv_heads = pool_shape.size() == 4 ? pool_shape[2] : 1, channels = pool_shape.back();
  const int64_t entry_bytes = channels * ByteWidth(pages.element_type());
  Attention work{};
  work.heads = work.out_heads = q.dimensions()[1];
  work.group = work.heads / kv_heads;
  work.page_size = pool_shape[1];
  work.ways = ways;
  work.entry_stride = kv_heads * channels;
  work.width = q.dimensions()[2];
  work.value_start = value_start;
  work.rank = out->dimensions()[2];
  work.scale = scale;
  work.is_bfloat16 = pages.element_type() != ffi::F32;
  work.is_narrow = is_narrow;

  Plan plan;
  for (const auto& [number, row] : rows.real) {
    work.table = page_table.typed_data() + number * page_table.dimensions()[1];
    work.position = row.position;
    work.queries = row.length * work.group;
    const int64_t keys = KeysBefore(work.position + row.length, work.page_size, ways);
    const int64_t used = CeilDiv(keys, work.page_size);
    auto is_outside = [&](int32_t page) { return page < 0 || page >= pool_shape[0]; };
    if (used > page_table.dimensions()[1] ||
        std::any_of(work.table, work.table + used, is_outside)) {
      return OutOfRange();
    }
    for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
      const int64_t place = row.start * work.heads + kv_head * work.group;
      work.q = q.typed_data() + place * work.width;
      work.out = out->typed_data() + place * work.rank;
      work.log_sums = log_sums->typed_data() + place;
      work.pages = static_cast<const char*>(pages.untyped_data()) + kv_head * entry_bytes;
      plan.Add(work, kv_heads);
    }
  }
  return plan.Run(pool);
}

}  // namespace
}  // namespace ling

#pragma GCC visibility push(default)

using namespace ling;

XLA_FFI_DEFINE_HANDLER_SYMBOL(LingAttend, kGuarded<Attend>,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats3>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Table>()
                                  .Arg<Table>()
                                  .Ret<Floats3>()
                                  .Ret<Floats2>()
                                  .Attr<int64_t>("value_start")
                                  .Attr<float>("scale")
                                  .Attr<int64_t>("ways")
                                  .Attr<bool>("is_narrow"));

#pragma GCC visibility pop
