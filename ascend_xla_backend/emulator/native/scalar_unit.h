// The scalar unit's operations. A variable holds an int32, or a float's bits.
#pragma once

#include "execute.h"
#include "numbers.h"

namespace ascend {

inline int32_t LoadScalar(const Argument& x) {
  if (x.rows == 0 || x.columns == 0) return 0;  // past the array's edge
  switch (x.dtype) {
    case DType::kF16: return BitCast<int32_t>(float(*x.Row<Half>(0)));
    case DType::kBF16: return BitCast<int32_t>(float(*x.Row<BFloat16>(0)));
    case DType::kI8: return *x.Row<int8_t>(0);
    default: return *x.Row<int32_t>(0);
  }
}

// Integer edge cases give what XLA gives.
inline int32_t ComputeScalar(const Issued& issued) {
  const auto& [_, first, second, third, unused] = issued.arguments;
  const int64_t a = first.integer, b = second.integer;
  const float x = first.real, y = second.real;
  auto real = BitCast<int32_t, float>;
  switch (issued.statement->opcode) {
    case Opcode::kLoad:
    case Opcode::kGetValue: return LoadScalar(first);
    case Opcode::kCopy: return a;
    case Opcode::kMul: return a * b;
    case Opcode::kDiv: return b ? a / b : -1;
    case Opcode::kRem: return b ? a % b : a;
    case Opcode::kMin: return Min(a, b);
    case Opcode::kMax: return Max(a, b);
    case Opcode::kAnd: return a & b;
    case Opcode::kOr: return a | b;
    case Opcode::kXor: return a ^ b;
    case Opcode::kShl: return uint64_t(b) < 32 ? uint32_t(a) << b : 0;
    case Opcode::kShr: return a >> (uint64_t(b) < 32 ? b : 31);
    case Opcode::kEq: return a == b;
    case Opcode::kNe: return a != b;
    case Opcode::kLt: return a < b;
    case Opcode::kLe: return a <= b;
    case Opcode::kSelect: return a ? b : third.integer;
    case Opcode::kFCopy: return real(x);
    case Opcode::kFAdd: return real(x + y);
    case Opcode::kFSub: return real(x - y);
    case Opcode::kFMul: return real(x * y);
    case Opcode::kFDiv: return real(x / y);
    case Opcode::kFMin: return real(Min(x, y));
    case Opcode::kFMax: return real(Max(x, y));
    case Opcode::kFSelect: return real(a ? y : third.real);
    case Opcode::kFloat: return real(a);
    case Opcode::kFEq: return x == y;
    case Opcode::kFNe: return x != y;
    case Opcode::kFLt: return x < y;
    case Opcode::kFLe: return x <= y;
    case Opcode::kInt: return ToInteger<int32_t>(x);
    default: __builtin_unreachable();
  }
}

}  // namespace ascend
