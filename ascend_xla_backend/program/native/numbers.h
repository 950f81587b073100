// 16-bit floats and elementary functions, without branches so that loops over them vectorise.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace ascend {

template <class To, class From>
inline To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// Both round to nearest, ties to even.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float x) {
    uint32_t wide = BitCast<uint32_t>(x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return BitCast<float>(uint32_t{bits} << 16); }
};

struct Half {
  uint16_t bits;

  Half() = default;
  explicit Half(float x) {
    float size = std::fabs(x);
    uint32_t wide = BitCast<uint32_t>(size);
    uint32_t normal = (wide - (112u << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are.
    uint32_t subnormal = BitCast<uint32_t>(size + 0.5f) - BitCast<uint32_t>(0.5f);
    uint32_t finite = size < 0x1p-14f ? subnormal : normal;
    bits = (BitCast<uint32_t>(x) >> 16 & 0x8000) | (x != x          ? 0x7e00
                                                    : size >= 65520 ? 0x7c00
                                                                    : finite);
  }
  operator float() const {
    uint32_t size = bits & 0x7fff;
    uint32_t wide = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    uint32_t subnormal = BitCast<uint32_t>(int32_t(size) * 0x1p-24f);
    return BitCast<float>(uint32_t(bits & 0x8000) << 16 | (size < 0x400 ? subnormal : wide));
  }
};

// These pass a NaN on.
template <class T>
inline T Max(T a, T b) {
  return (a > b) | (a != a) ? a : b;
}
template <class T>
inline T Min(T a, T b) {
  return (a < b) | (a != a) ? a : b;
}

// Saturates, and turns NaN into zero.
template <class Integer>
inline Integer ToInteger(float x) {
  constexpr float kLimit = -float(std::numeric_limits<Integer>::min());
  Integer inside = static_cast<int32_t>(std::fabs(x) < kLimit ? x : 0.0f);
  return x >= kLimit    ? std::numeric_limits<Integer>::max()
         : x <= -kLimit ? std::numeric_limits<Integer>::min()
                        : inside;
}

inline constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

inline float Exp(float x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  x = std::min(std::max(x, -104.0f), 89.0f);  // in this order, a NaN stays
  float shifted = x * 1.44269504f + kRounder;
  float n = shifted - kRounder;
  float r = x - n * kLn2High - n * kLn2Low;
  float series = 1.0f / 5040;
  for (float c : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * r + c;
  // 2^n in two factors, since n reaches past the exponent's range at both ends.
  int32_t whole = BitCast<uint32_t>(shifted) - BitCast<uint32_t>(kRounder), half = whole >> 1;
  auto power = [](int32_t e) { return BitCast<float>((uint32_t(e) + 127) << 23); };
  return series * power(half) * power(whole - half);
}

inline float Log(float x) {
  // x = 2^e m, with m between sqrt(1/2) and sqrt(2); then log m = 2 atanh(s).
  int32_t e = int32_t(BitCast<uint32_t>(x) - BitCast<uint32_t>(0.70710678f)) >> 23;
  float m = BitCast<float>(BitCast<uint32_t>(x) - (uint32_t(e) << 23));
  float s = (m - 1) / (m + 1), series = 2.0f / 9;
  for (float c : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = series * (s * s) + c;
  float finite = e * kLn2High + (e * kLn2Low + s * series);
  return x == 0 ? -kInfinity : x == kInfinity ? x : x > 0 ? finite : kNaN;
}

}  // namespace ascend
