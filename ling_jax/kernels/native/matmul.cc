// Dense projections and the routed experts, as XLA custom calls.
#include <cstring>

#include "kernels.h"
#include "threads.h"

namespace ling {
namespace {

using Floats2 = ffi::BufferR2<ffi::F32>;
using Integers = ffi::Span<const int64_t>;

constexpr int64_t kRowsInTask = 16;  // while preparing activations

// A matrix, or one for each expert.
class Stack {
 public:
  // Each comes as two arrays, its data and its scales, and three numbers: its format and its block.
  Stack(ffi::RemainingArgs& arrays, Integers numbers, int64_t index) {
    const ffi::AnyBuffer data = *arrays.get<ffi::AnyBuffer>(2 * index);
    const ffi::AnyBuffer scales = *arrays.get<ffi::AnyBuffer>(2 * index + 1);
    const auto shape = data.dimensions();
    Matrix& m = first_;
    count_ = shape.size() == 3 ? shape[0] : 1;
    m.format = Format(numbers[3 * index]);
    m.data = static_cast<const char*>(data.untyped_data());
    m.outputs = shape[shape.size() - 2];
    m.inputs = shape.back() * (m.format == Format::kInt4 || m.format == Format::kMxfp4 ? 2 : 1);
    m.row_bytes = data.size_bytes() / count_ / m.outputs;
    if (!scales.element_count()) return;
    m.scales = static_cast<const char*>(scales.untyped_data());
    m.scale_size = scales.size_bytes() / scales.element_count();
    m.scale_columns = scales.dimensions().back();
    m.block_rows = numbers[3 * index + 1];
    // A scale for the whole row needs no power of two, since every group shifts down to it.
    m.group_shift = m.scale_columns == 1 ? 62 : __builtin_ctzll(numbers[3 * index + 2] / kGroup);
    scale_bytes_ = scales.size_bytes() / count_;
  }

  int64_t count() const { return count_; }
  const Matrix* operator->() const { return &first_; }

  Matrix operator[](int64_t expert) const {
    Matrix matrix = first_;
    matrix.data += expert * matrix.outputs * matrix.row_bytes;
    if (matrix.scales) matrix.scales += expert * scale_bytes_;
    return matrix;
  }

 private:
  Matrix first_{};
  int64_t count_, scale_bytes_ = 0;
};

// Rows of activations, ready to be multiplied.
struct Prepared {
  Operand operand;
  int64_t count, inputs;
  char* start = nullptr;

  // The extra line keeps a tile's rows from falling in the same sets of the cache.
  int64_t row_floats() const { return (CeilDiv(inputs, 16) + 1) * 16; }
  int64_t floats() const { return count * row_floats(); }
  char* row(int64_t number) const { return start + 4 * number * row_floats(); }

  // `pitch` is the distance between the rows of x.
  Phase From(const Kernels& kernels, const float* x, int64_t pitch) const {
    return {CeilDiv(count, kRowsInTask), [=, &kernels](int64_t task) {
              for (int64_t i = task * kRowsInTask; i < std::min(count, (task + 1) * kRowsInTask);
                   ++i) {
                kernels.prepare(operand, x + i * pitch, inputs, row(i));
              }
            }};
  }
};

// The columns in a task: enough tasks for each thread to take several, but of at most `most`.
int64_t TaskWidth(int64_t columns, int64_t tasks, int64_t most) {
  return std::clamp<int64_t>(columns / tasks / 64 * 64, 64, most);
}

// The columns in a task of a few tokens, whose speed is that of memory. A task's first reads are
// not prefetched, so small matrices are cut into fewer tasks: down to one for each thread.
int64_t StreamingWidth(int64_t columns, int64_t row_bytes, int64_t threads) {
  constexpr int64_t kLeastBytes = 256 << 10;
  const int64_t each = std::max<int64_t>(columns * row_bytes / kLeastBytes / threads, 1);
  if (each >= 8) return TaskWidth(columns, 8 * threads, 1024);
  return std::max<int64_t>(CeilDiv(columns, each * threads * kPanel) * kPanel, 64);
}

// The rows in a task: all of them, unless the matrices are too narrow to give that many tasks.
int64_t TaskHeight(int64_t rows, int64_t tasks_across, int64_t tasks) {
  constexpr int64_t kUnit = 48;  // a whole number of tiles, and enough to repay reading the weights
  return std::max<int64_t>(CeilDiv(rows, kUnit * CeilDiv(tasks, tasks_across)), 1) * kUnit;
}

// Several matrices of one format may share the same inputs.
ffi::Error Project(ffi::ThreadPool pool, Floats2 x, ffi::RemainingArgs arrays,
                   ffi::RemainingRets results, Integers numbers, bool is_narrow) {
  const Kernels& kernels = ChosenKernels();
  const int64_t capacity = x.dimensions()[0], inputs = x.dimensions()[1];
  const int64_t tokens = RowsInUse(x.typed_data(), capacity, inputs);
  std::vector<Matrix> matrices;
  int64_t columns = 0;
  for (size_t i = 0; i < results.size(); ++i) {
    columns += matrices.emplace_back(Stack(arrays, numbers, i)[0]).outputs;
  }
  Prepared prepared{kernels.operand_for(matrices[0].format, is_narrow), tokens, inputs};
  prepared.start = reinterpret_cast<char*>(Scratch<Use::kCall>(prepared.floats()));
  std::vector<const char*> rows(tokens);
  for (int64_t token = 0; token < tokens; ++token) rows[token] = prepared.row(token);

  const int64_t threads = pool.num_threads();
  const int64_t width = tokens > 32 ? TaskWidth(columns, 8 * threads, 128)
                                    : StreamingWidth(columns, matrices[0].row_bytes, threads);
  const int64_t height = TaskHeight(tokens, CeilDiv(columns, width), 12 * threads);
  std::vector<Product> products;
  for (size_t i = 0; i < results.size(); ++i) {
    const int64_t outputs = matrices[i].outputs;
    float* out = (*results.get<Floats2>(i))->typed_data();
    std::fill(out + tokens * outputs, out + capacity * outputs, 0.0f);
    for (int64_t first = 0; first < outputs; first += width) {
      for (int64_t token = 0; token < tokens; token += height) {
        products.push_back(
            {&matrices[i], prepared.operand, &rows[token], std::min(height, tokens - token), first,
             std::min(outputs, first + width), out + token * outputs + first, outputs});
      }
    }
  }
  return Team::Run(pool, tokens * inputs * columns,
                   {prepared.From(kernels, x.typed_data(), inputs),
                    {int64_t(products.size()), [&](int64_t i) { kernels.multiply(products[i]); }}});
}

// The (token, expert) pairs, sorted by expert. An id that is out of range chooses none.
struct Routing {
  struct Run {
    int64_t expert, first, count;
  };
  std::vector<int64_t> choices;  // each pair's place in `chosen`
  std::vector<Run> runs;
  int64_t longest = 0;

  Routing(const int32_t* chosen, int64_t size, int64_t experts) {
    for (int64_t i = 0; i < size; ++i) {
      if (0 <= chosen[i] && chosen[i] < experts) choices.push_back(i);
    }
    std::stable_sort(choices.begin(), choices.end(),
                     [&](int64_t a, int64_t b) { return chosen[a] < chosen[b]; });
    for (int64_t pair = 0; pair < int64_t(choices.size()); ++pair) {
      const int64_t expert = chosen[choices[pair]];
      if (runs.empty() || runs.back().expert != expert) runs.push_back({expert, pair, 0});
      longest = std::max(longest, ++runs.back().count);
    }
  }
};

// A task of the last phase owns some columns of the result, and takes the experts in order. So a
// token's sum does not depend on the threads, or on the rest of its batch.
ffi::Error MixExperts(ffi::ThreadPool pool, Floats2 x, ffi::BufferR2<ffi::S32> chosen,
                      Floats2 weights, ffi::RemainingArgs arrays, ffi::Result<Floats2> result,
                      Integers numbers, bool is_narrow, bool is_situ, float gate_cap,
                      float up_cap) {
  const Kernels& kernels = ChosenKernels();
  const Stack gate(arrays, numbers, 0), up(arrays, numbers, 1), down(arrays, numbers, 2);
  const int64_t tokens = x.dimensions()[0], embed = gate->inputs, hidden = gate->outputs;
  const Routing routing(chosen.typed_data(), chosen.element_count(), gate.count());
  const int64_t pairs = routing.choices.size(), runs = routing.runs.size();
  auto token_of = [&](int64_t pair) { return routing.choices[pair] / chosen.dimensions()[1]; };

  // Each pair's hidden values are prepared in a row of their own, beside the plain ones.
  Prepared inputs{kernels.operand_for(gate->format, is_narrow), tokens, embed};
  Prepared hiddens{kernels.operand_for(down->format, is_narrow), pairs, hidden};
  float* const activated = Scratch<Use::kCall>(pairs * hidden + inputs.floats() + hiddens.floats());
  inputs.start = reinterpret_cast<char*>(activated + pairs * hidden);
  hiddens.start = inputs.row(tokens);
  std::vector<const char*> input_rows(pairs), hidden_rows(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    input_rows[pair] = inputs.row(token_of(pair));
    hidden_rows[pair] = hiddens.row(pair);
  }

  const int64_t threads = pool.num_threads();
  const int64_t up_width = TaskWidth(runs * hidden, 8 * threads, 512);
  const int64_t up_tasks = CeilDiv(hidden, up_width);
  auto activate = [&](int64_t task) {
    const auto [expert, pair, count] = routing.runs[task / up_tasks];
    const int64_t first = task % up_tasks * up_width, width = std::min(up_width, hidden - first);
    float *const gates = Scratch<Use::kTask>(2 * count * width), *const ups = gates + count * width;
    for (const auto& [matrix, out] : {std::pair(gate[expert], gates), std::pair(up[expert], ups)}) {
      kernels.multiply(
          {&matrix, inputs.operand, &input_rows[pair], count, first, first + width, out, width});
    }
    for (int64_t i = 0; i < count; ++i) {
      float* out = activated + (pair + i) * hidden + first;
      kernels.activate(gates + i * width, ups + i * width, {is_situ, gate_cap, up_cap}, width, out);
    }
  };

  const int64_t down_width = TaskWidth(embed, (tokens > 32 ? 2 : 4) * threads, 1024);
  auto mix = [&](int64_t task) {
    const int64_t first = task * down_width, width = std::min(down_width, embed - first);
    float* const sums = result->typed_data() + first;
    float* const outs = Scratch<Use::kTask>(routing.longest * width);
    for (int64_t token = 0; token < tokens; ++token)
      std::memset(sums + token * embed, 0, 4 * width);
    for (const auto [expert, pair, count] : routing.runs) {
      const Matrix matrix = down[expert];
      kernels.multiply(
          {&matrix, hiddens.operand, &hidden_rows[pair], count, first, first + width, outs, width});
      for (int64_t i = 0; i < count; ++i) {
        const float weight = weights.typed_data()[routing.choices[pair + i]];
        kernels.add_scaled(outs + i * width, weight, width, sums + token_of(pair + i) * embed);
      }
    }
  };
  return Team::Run(pool, 3 * pairs * embed * hidden,
                   {inputs.From(kernels, x.typed_data(), embed),
                    {runs * up_tasks, activate},
                    hiddens.From(kernels, activated, hidden),
                    {CeilDiv(embed, down_width), mix}});
}

}  // namespace
}  // namespace ling

#pragma GCC visibility push(default)

using namespace ling;

XLA_FFI_DEFINE_HANDLER_SYMBOL(LingProject, kGuarded<Project>,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats2>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<Integers>("numbers")
                                  .Attr<bool>("is_narrow"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(LingMixExperts, kGuarded<MixExperts>,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats2>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<Floats2>()
                                  .RemainingArgs()
                                  .Ret<Floats2>()
                                  .Attr<Integers>("numbers")
                                  .Attr<bool>("is_narrow")
                                  .Attr<bool>("is_situ")
                                  .Attr<float>("gate_cap")
                                  .Attr<float>("up_cap"));

#pragma GCC visibility pop
