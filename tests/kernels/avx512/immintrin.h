// Stands in for the AVX-512 instructions that the kernels name, as Intel's manual defines them, so
// that those kernels can be tested on a processor without them.
#pragma once

#include <stdint.h>

typedef long long __m128i __attribute__((vector_size(16)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));

namespace {

template <class T, class Vector>
T Lane(const Vector& x, int number) {
  T value;
  __builtin_memcpy(&value, reinterpret_cast<const char*>(&x) + number * sizeof value, sizeof value);
  return value;
}

template <class T, class Vector = __m512i, class Function>
__attribute__((noinline)) Vector EachLane(Function function) {
  T lanes[64 / sizeof(T)];
  for (unsigned i = 0; i < 64 / sizeof(T); ++i) lanes[i] = function(i);
  return Lane<Vector>(lanes, 0);
}

template <class A, class B>
int32_t SumOfProducts(const __m512i& a, const __m512i& b, int lane, int count) {
  int32_t sum = 0;
  for (int i = lane * count; i < (lane + 1) * count; ++i) sum += Lane<A>(a, i) * Lane<B>(b, i);
  return sum;
}

inline __m512i _mm512_maskz_cvtepu8_epi32(int, __m128i a) {
  return EachLane<int32_t>([&](int i) { return Lane<uint8_t>(a, i); });
}
inline __m512i _mm512_maskz_cvtepu16_epi32(int, __m256i a) {
  return EachLane<int32_t>([&](int i) { return Lane<uint16_t>(a, i); });
}
inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  return EachLane<int32_t>([&](int i) { return SumOfProducts<int16_t, int16_t>(a, b, i, 2); });
}
inline __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  return EachLane<int16_t>([&](int i) {
    const int32_t sum = SumOfProducts<uint8_t, int8_t>(a, b, i, 2);
    return sum > INT16_MAX ? INT16_MAX : sum < INT16_MIN ? INT16_MIN : sum;
  });
}
inline __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
  return EachLane<int8_t>([&](int i) {
    const int index = Lane<int8_t>(b, i);
    return index < 0 ? 0 : Lane<int8_t>(a, i / 16 * 16 + index % 16);
  });
}
inline __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  return EachLane<int32_t>(
      [&](int i) { return Lane<int32_t>(sums, i) + SumOfProducts<int16_t, int16_t>(a, b, i, 2); });
}
inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  return EachLane<int32_t>(
      [&](int i) { return Lane<int32_t>(sums, i) + SumOfProducts<uint8_t, int8_t>(a, b, i, 4); });
}
inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  auto wide = [](uint32_t bits) { return Lane<float>(bits << 16, 0); };
  return EachLane<float, __m512>([&](int i) {
    return sums[i] + wide(a[2 * i + 1]) * wide(b[2 * i + 1]) + wide(a[2 * i]) * wide(b[2 * i]);
  });
}

}  // namespace
