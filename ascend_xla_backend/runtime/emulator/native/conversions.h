// Conversions between types. An integer result saturates, and NaN gives zero.
#pragma once

#include <algorithm>

#include "execute.h"
#include "numbers.h"
#include "vector_unit.h"

namespace ascend {

// Calls `f` with the function that rounds a float to a whole number in this mode.
template <class F>
void WithRounding(Word mode, F f) {
  if (mode == Word::kTrunc) return f([](float x) { return std::trunc(x); });
  if (mode == Word::kFloor) return f([](float x) { return std::floor(x); });
  if (mode == Word::kCeil) return f([](float x) { return std::ceil(x); });
  f([](float x) { return std::nearbyint(x); });
}

template <class To, class From>
void RoundToInteger(const Argument& d, const Argument& a, Word mode) {
  WithRounding(mode, [&](auto round) {
    Map<To, From>(d, a, [round](float x) { return ToInteger<To>(round(x)); });
  });
}

inline void Convert(const Argument& d, const Argument& a, Word mode) {
  auto exact = [](auto x) { return float(x); };
  auto is = [&](DType to, DType from) { return d.dtype == to && a.dtype == from; };
  if (is(DType::kF16, DType::kF32)) return Map<Half, float>(d, a, exact);
  if (is(DType::kBf16, DType::kF32)) return Map<BFloat16, float>(d, a, exact);
  if (is(DType::kF32, DType::kF16)) return Map<float, Half>(d, a, exact);
  if (is(DType::kF32, DType::kBf16)) return Map<float, BFloat16>(d, a, exact);
  if (is(DType::kF32, DType::kI32)) return Map<float, int32_t>(d, a, exact);
  if (is(DType::kF32, DType::kI16)) return Map<float, int16_t>(d, a, exact);
  if (is(DType::kF16, DType::kI16)) return Map<Half, int16_t>(d, a, exact);
  if (is(DType::kF16, DType::kI8)) return Map<Half, int8_t>(d, a, exact);
  if (is(DType::kI32, DType::kF32)) return RoundToInteger<int32_t, float>(d, a, mode);
  if (is(DType::kI32, DType::kF16)) return RoundToInteger<int32_t, Half>(d, a, mode);
  if (is(DType::kI32, DType::kBf16)) return RoundToInteger<int32_t, BFloat16>(d, a, mode);
  if (is(DType::kI16, DType::kF32)) return RoundToInteger<int16_t, float>(d, a, mode);
  if (is(DType::kI8, DType::kF16)) return RoundToInteger<int8_t, Half>(d, a, mode);
  if (is(DType::kI16, DType::kI32)) {
    return Map<int16_t, int32_t>(d, a, [](int32_t x) { return Min(Max(x, INT16_MIN), INT16_MAX); });
  }
  if (is(DType::kF32, DType::kF32)) {
    return WithRounding(mode, [&](auto round) { Map<float, float>(d, a, round); });
  }
  FailOnType();
}

// The Fixpipe multiplies an accumulator by a scalar as it narrows it. It reads only the top 19
// bits of the scalar.
inline void Scale(const Argument& d, const Argument& a, float scalar) {
  const float scale = BitCast<float>(BitCast<uint32_t>(scalar) & 0xffffe000);
  auto scaled = [=](float x) { return x * scale; };
  auto quantised = [=](float x) { return ToInteger<int8_t>(std::nearbyint(x * scale)); };
  auto is = [&](DType to, DType from) { return d.dtype == to && a.dtype == from; };
  if (is(DType::kF16, DType::kI32)) return Map<Half, int32_t>(d, a, scaled);
  if (is(DType::kI8, DType::kI32)) return Map<int8_t, int32_t>(d, a, quantised);
  if (is(DType::kI8, DType::kF32)) return Map<int8_t, float>(d, a, quantised);
  FailOnType();
}

// A byte holds two signed 4-bit integers, the first in its low half.
inline void UnpackNibbles(const Argument& halves, const Argument& bytes) {
  const int64_t columns = bytes.columns;
  for (int64_t row = 0; row < bytes.rows; ++row) {
    Half* out = halves.Row<Half>(row);
    const int8_t* x = bytes.Row<int8_t>(row);
#pragma omp simd
    for (int64_t i = 0; i < columns; ++i) {
      out[2 * i].bits = Half(float(int8_t(uint8_t(x[i]) << 4) >> 4)).bits;
      out[2 * i + 1].bits = Half(float(x[i] >> 4)).bits;
    }
  }
}

inline void PackNibbles(const Argument& bytes, const Argument& halves, Word mode) {
  WithRounding(mode, [&](auto round) {
    auto nibble = [&](float x) { return std::clamp<int>(ToInteger<int8_t>(round(x)), -8, 7) & 15; };
    for (int64_t row = 0; row < bytes.rows; ++row) {
      uint8_t* out = bytes.Row<uint8_t>(row);
      const Half* x = halves.Row<Half>(row);
      for (int64_t i = 0; i < bytes.columns; ++i) {
        out[i] = nibble(x[2 * i]) | nibble(x[2 * i + 1]) << 4;
      }
    }
  });
}

}  // namespace ascend
