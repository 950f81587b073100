#include "execute.h"

#include <functional>
#include <mutex>

#include "conversions.h"
#include "cube_unit.h"
#include "permutations.h"
#include "print.h"
#include "vector_unit.h"

namespace ascend {
namespace {

Argument Transposed(Argument tile) {
  std::swap(tile.rows, tile.columns);
  std::swap(tile.row_step, tile.column_step);
  return tile;
}

// What is left of a tile from a row and a column on.
Argument From(Argument tile, int64_t row, int64_t column) {
  tile.data += (row * tile.row_step + column * tile.column_step) * SizeOf(tile.dtype);
  return tile;
}

// Core groups run on several threads, and may add to the same bytes.
void StoreAdd(const Argument& window, const Argument& tile) {
  static std::mutex mutex;
  if (!window.data) return;  // it is wholly past its array's edge
  const std::lock_guard lock(mutex);
  if (window.dtype == DType::kBf16) return Combine<BFloat16>(window, window, tile, std::plus());
  Binary(window, window, tile, std::plus());
}

template <int kLanes>
void Execute(const Issued& issued) {
  const auto& [d, a, b, c, _] = issued.arguments;
  auto max = [](auto x, auto y) { return Max(x, y); };
  auto divide = [](auto x, auto y) { return float(x) / float(y); };
  switch (issued.statement->opcode) {
    case Opcode::kTload: return Transfer(d, a);
    case Opcode::kTstore:
    case Opcode::kTmov: return d.dtype == a.dtype ? Transfer(d, a) : Convert(d, a, Word::kRint);
    case Opcode::kTstoreAdd: return StoreAdd(d, a);
    case Opcode::kTstoreScaled: return Scale(d, a, b.real);
    case Opcode::kPrint: return Print(d, a);
    case Opcode::kTextract: return Transfer(d, From(a, b.integer, c.integer));
    case Opcode::kTtrans: return Transfer(d, Transposed(a));
    case Opcode::kTmatmul:
    case Opcode::kTmatmulAcc:
      return Multiply<kLanes>(d, a, b, issued.statement->opcode == Opcode::kTmatmulAcc);
    case Opcode::kTadd: return Binary(d, a, b, std::plus());
    case Opcode::kTsub: return Binary(d, a, b, std::minus());
    case Opcode::kTmul: return Binary(d, a, b, std::multiplies());
    case Opcode::kTdiv: return Binary(d, a, b, divide);
    case Opcode::kTmax: return Binary(d, a, b, max);
    case Opcode::kTmin: return Binary(d, a, b, [](auto x, auto y) { return Min(x, y); });
    case Opcode::kTand: return Bitwise(d, a, b, std::bit_and());
    case Opcode::kTor: return Bitwise(d, a, b, std::bit_or());
    case Opcode::kTshls: return Shift(d, a, b.integer, [](uint32_t x, int n) { return x << n; });
    case Opcode::kTshrs: return Shift(d, a, b.integer, [](int32_t x, int n) { return x >> n; });
    case Opcode::kTshrsLogical:
      return Shift(d, a, b.integer, [](uint32_t x, int n) { return x >> n; });
    case Opcode::kTexp: return Unary(d, a, [](float x) { return Exp(x); });
    case Opcode::kTlog: return Unary(d, a, [](float x) { return Log(x); });
    case Opcode::kTsqrt: return Unary(d, a, [](float x) { return std::sqrt(x); });
    case Opcode::kTabs: return Unary(d, a, [](float x) { return std::fabs(x); });
    case Opcode::kTcvt: return Convert(d, a, b.word);
    case Opcode::kTcvtUnsigned: return Map<Half, uint8_t>(d, a, [](float x) { return x; });
    case Opcode::kTcvtUnpack: return UnpackNibbles(d, a);
    case Opcode::kTcvtPack: return PackNibbles(d, a, b.word);
    case Opcode::kTgather: return Gather(d, a, b);
    case Opcode::kTgatherPattern: return GatherByPattern(d, a, b.word);
    case Opcode::kTscatter: return Scatter(d, a, b);
    case Opcode::kTsort32: return SortRuns(d, a, b);
    case Opcode::kTmrgsort: return MergeRuns(d, a, b.integer);
    case Opcode::kTexpands: return Expand(d, a);
    case Opcode::kTrowsum: return ReduceRows(d, a, b, std::plus());
    case Opcode::kTrowmax: return ReduceRows(d, a, b, max);
    case Opcode::kTcolsum: return ReduceColumns(d, a, std::plus());
    case Opcode::kTcolmax: return ReduceColumns(d, a, max);
    case Opcode::kTsel: return Select(d, a, b, c);
    case Opcode::kTcmps:
      if (c.word == Word::kEq) Compare(d, a, b, std::equal_to());
      if (c.word == Word::kNe) Compare(d, a, b, std::not_equal_to());
      if (c.word == Word::kLt) Compare(d, a, b, std::less());
      if (c.word == Word::kLe) Compare(d, a, b, std::less_equal());
      if (c.word == Word::kGt) Compare(d, a, b, std::greater());
      if (c.word == Word::kGe) Compare(d, a, b, std::greater_equal());
      return;
    default:  // the core runs scalar statements and flags itself
      throw std::runtime_error("The emulator lacks " + std::string(issued.statement->name) + ".");
  }
}

// `flatten` inlines everything, so that all of it is compiled for the stated target.
[[gnu::flatten]] void Execute128(const Issued& issued) { Execute<4>(issued); }

#ifdef __x86_64__
[[gnu::flatten, gnu::target("avx2,fma")]] void Execute256(const Issued& issued) {
  Execute<8>(issued);
}

[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma")]] void Execute512(
    const Issued& issued) {
  Execute<16>(issued);
}
#endif

}  // namespace

Executor ChooseExecutor([[maybe_unused]] int max_bits) {
#ifdef __x86_64__
  if (max_bits >= 512 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return Execute512;
  }
  if (max_bits >= 256 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return Execute256;
  }
#endif
  return Execute128;
}

}  // namespace ascend
