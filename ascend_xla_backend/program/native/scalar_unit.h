// The scalar unit's operations. A variable holds an int32, or a float's bits.
#pragma once

#include <cstddef>

#include "numbers.h"
#include "program.h"

namespace ascend {

inline int32_t LoadScalar(DType dtype, const std::byte* place) {
  switch (dtype) {
    case DType::kF16: return BitCast<int32_t>(float(*reinterpret_cast<const Half*>(place)));
    case DType::kBf16: return BitCast<int32_t>(float(*reinterpret_cast<const BFloat16*>(place)));
    case DType::kI8: return *reinterpret_cast<const int8_t*>(place);
    case DType::kU8: return *reinterpret_cast<const uint8_t*>(place);
    case DType::kI16: return *reinterpret_cast<const int16_t*>(place);
    case DType::kU16: return *reinterpret_cast<const uint16_t*>(place);
    default: return *reinterpret_cast<const int32_t*>(place);
  }
}

// Integer edge cases give what XLA gives.
inline int32_t ComputeScalar(Opcode opcode, int32_t first, int32_t second, int32_t third) {
  const int64_t a = first, b = second;
  const float x = BitCast<float>(first), y = BitCast<float>(second);
  auto real = BitCast<int32_t, float>;
  switch (opcode) {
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
    case Opcode::kSelect: return a ? b : third;
    case Opcode::kFcopy: return real(x);
    case Opcode::kFadd: return real(x + y);
    case Opcode::kFsub: return real(x - y);
    case Opcode::kFmul: return real(x * y);
    case Opcode::kFdiv: return real(x / y);
    case Opcode::kFmin: return real(Min(x, y));
    case Opcode::kFmax: return real(Max(x, y));
    case Opcode::kFselect: return a ? second : third;
    case Opcode::kFloat: return real(a);
    case Opcode::kFeq: return x == y;
    case Opcode::kFne: return x != y;
    case Opcode::kFlt: return x < y;
    case Opcode::kFle: return x <= y;
    case Opcode::kInt: return ToInteger<int32_t>(x);
    default: __builtin_unreachable();
  }
}

}  // namespace ascend
