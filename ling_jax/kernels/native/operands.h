// Turns a row of activations into the form in which the tiles read it.
#pragma once

#include "simd.h"

namespace ling {
namespace {

// Values are in the order in which a word's nibbles come out: its four even ones, then its odd.
struct ByteGroup {
  int8_t values[kGroup];
  float scale;
  int32_t start[2];  // for int4 and for mxfp4: the sum that undoes the offset of their weights
};
constexpr int kInt4Offset = 8, kMxfp4Offset = 12;

Operand OperandFor(Format format, bool is_narrow) {
  if (format == Format::kW8a8) return Operand::kSteps;
  if (!is_narrow) return Operand::kFloat32;
#ifdef LING_BFLOAT_DOTS
  if (format == Format::kBfloat16) return Operand::kBfloat16;
#endif
  if (kLanes > 4 && format == Format::kInt8) return Operand::kInt16;
  if (kLanes > 4 && (format == Format::kInt4 || format == Format::kMxfp4)) return Operand::kInt8;
  return Operand::kRounded;
}

// As integers, a NaN is the largest. So it reaches the scale, and from there the result.
LING_INLINE float LargestSize(const float* x, int64_t size) {
  int32_t largest = 0;
  for (int64_t i = 0; i < size; ++i) {
    const int32_t bits = Load<int32_t>(x + i) & 0x7fffffff;
    largest = bits > largest ? bits : largest;
  }
  return Load<float>(&largest);
}

// The nearest whole number, in the lowest bits.
LING_INLINE int32_t Nearest(float x) {
  x += 0x1.8p23f;
  return Load<int32_t>(&x);
}

LING_INLINE float Inverse(float scale) { return scale > 1e-37f ? 1 / scale : 0; }

// Each four values are ordered 0, 2, 1, 3, as a word's bytes come out. The scale follows them all.
void PrepareShorts(const float* x, int64_t inputs, int16_t* row) {
  const float scale = LargestSize(x, inputs) / 32767, inverse = Inverse(scale);
  for (int64_t i = 0; i < inputs; i += 4) {
    LING_UNROLL for (int j = 0; j < 4; ++j) row[i + j] =
        Nearest(x[i + j / 2 + j % 2 * 2] * inverse);
  }
  Store(row + inputs, scale);
}

LING_INLINE int32_t StartOfSum(int first_half, int second_half) {
#ifdef LING_INTEGER_DOTS
  return first_half + second_half;
#else
  return (first_half & 0xffff) | uint32_t(second_half) << 16;
#endif
}

void PrepareBytes(const float* x, ByteGroup& group) {
  group.scale = LargestSize(x, kGroup) / 127;
  const float inverse = Inverse(group.scale);
  // Each step is a plain loop over the group, which the compiler turns into a few instructions.
  int8_t values[kGroup], even[kGroup / 2], odd[kGroup / 2];
  int total = 0, first_half = 0;  // that is, of each eight
#pragma omp simd reduction(+ : total, first_half)
  for (int i = 0; i < kGroup; ++i) {
    const int value = Nearest(x[i] * inverse) - Nearest(0);
    values[i] = value;
    total += value;
    first_half += i & 4 ? 0 : value;
  }
#pragma omp simd
  for (int i = 0; i < kGroup / 2; ++i) {
    even[i] = values[2 * i];
    odd[i] = values[2 * i + 1];
  }
  for (int i = 0; i < kGroup / 8; ++i) {
    __builtin_memcpy(group.values + 8 * i, even + 4 * i, 4);
    __builtin_memcpy(group.values + 8 * i + 4, odd + 4 * i, 4);
  }
  const int halves[] = {first_half, total - first_half};
  group.start[0] = StartOfSum(-kInt4Offset * halves[0], -kInt4Offset * halves[1]);
  group.start[1] = StartOfSum(-kMxfp4Offset * halves[0], -kMxfp4Offset * halves[1]);
}

// The type in which W8A8's activations are multiplied. Floats hold them already scaled.
#ifdef LING_INTEGER_DOTS
using Step = int8_t;
#elif LING_LANES > 4
using Step = int16_t;
#else
using Step = float;
#endif

// It follows the steps of a row, if those are integers.
struct StepsEnd {
  float scale;
  int32_t sum;
};

// Rounds exactly as dense/operands.py does. Shorts are in the order of PrepareShorts.
void PrepareSteps(const float* x, int64_t inputs, Step* row) {
  constexpr float kSmallestRange = 1e-30f;
  const float size = LargestSize(x, inputs);
  const float largest = size < kSmallestRange ? kSmallestRange : size;
  const float inverse = 127 / largest;
  const float scale = largest * (1.0f / 127);
  int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < inputs; ++i) {
    // Nearest alone would be fused with the product, and round it once less.
    const float step = __builtin_rintf(x[i] * inverse);
    const int32_t whole = Nearest(step) - Nearest(0);
    row[i] = sizeof(Step) == 4 ? Step(step * scale) : Step(whole);
    sum += whole;
  }
  for (int64_t i = 0; sizeof(Step) == 2 && i < inputs; i += 4) {
    const Step second = row[i + 1];
    row[i + 1] = row[i + 2];
    row[i + 2] = second;
  }
  if (sizeof(Step) < 4) Store(row + inputs, StepsEnd{scale, sum});
}

// No form takes more room than float32 does.
void Prepare(Operand operand, const float* x, int64_t inputs, char* row) {
  switch (operand) {
    case Operand::kFloat32: __builtin_memcpy(row, x, 4 * inputs); return;
    case Operand::kRounded:
      for (int64_t i = 0; i < inputs; ++i) Store(row + 4 * i, RoundedBits(x[i]));
      return;
    case Operand::kBfloat16:
      for (int64_t i = 0; i < inputs; ++i) Store<uint16_t>(row + 2 * i, RoundedBits(x[i]) >> 16);
      return;
    case Operand::kInt16: return PrepareShorts(x, inputs, reinterpret_cast<int16_t*>(row));
    case Operand::kSteps: return PrepareSteps(x, inputs, reinterpret_cast<Step*>(row));
    case Operand::kInt8:
      for (int64_t i = 0; i < inputs / kGroup; ++i) {
        PrepareBytes(x + i * kGroup, reinterpret_cast<ByteGroup*>(row)[i]);
      }
  }
}

}  // namespace
}  // namespace ling
