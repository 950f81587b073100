// Vectors of the instruction set that is being compiled for, and the few operations that the
// compiler's own arithmetic on them lacks.
#pragma once

#include "kernels.h"

#if LING_LANES > 4
#include <immintrin.h>
#endif

#define LING_INLINE inline __attribute__((always_inline))
#define LING_UNROLL _Pragma("GCC unroll 16")

namespace ling {
namespace {

constexpr int kLanes = LING_LANES;
constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kLine = 4 * kPanel;  // the bytes of one word from each row of a panel
constexpr int kRegisters = kLanes == 8 ? 16 : 32;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

template <class T>
LING_INLINE T Load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
LING_INLINE void Store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

LING_INLINE Floats Splat(float x) { return x - Floats{}; }
LING_INLINE Words SplatWord(const void* from) { return Load<uint32_t>(from) + Words{}; }
LING_INLINE Floats ToFloats(Ints x) { return __builtin_convertvector(x, Floats); }
LING_INLINE int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }

LING_INLINE Ints LaneNumbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load<Ints>(kNumbers);
}

// Both keep a NaN in `x`.
LING_INLINE Floats AtMost(Floats x, Floats most) { return most < x ? most : x; }
LING_INLINE Floats AtLeast(Floats x, Floats least) { return least > x ? least : x; }

// The first `count` values of a vector, where it may have fewer than its lanes.
LING_INLINE Floats LoadPart(const float* from, int64_t count) {
  if (count >= kLanes) return Load<Floats>(from);
  Floats x{};
  __builtin_memcpy(&x, from, 4 * count);
  return x;
}

LING_INLINE void StorePart(float* to, Floats x, int64_t count) {
  count >= kLanes ? Store(to, x) : void(__builtin_memcpy(to, &x, 4 * count));
}

LING_INLINE float FromBfloat16(uint16_t bits) {
  const uint32_t wide = uint32_t(bits) << 16;
  return Load<float>(&wide);
}

// The bits of the nearest bfloat16, in the upper half.
LING_INLINE uint32_t RoundedBits(float x) {
  const uint32_t bits = Load<uint32_t>(&x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000;
}

// Within about one unit in the last place. Results below 1e-38 are zero.
LING_INLINE Floats Exp(Floats x) {
  constexpr float kShift = 0x1.8p23f;  // adding it leaves a whole number in the lowest bits
  const Floats limited = AtMost(x, Splat(88.0f));
  const Floats shifted = limited * 1.44269504f + kShift, twos = shifted - kShift;
  const Floats r = limited - twos * 0.693359375f + twos * 2.12194440e-4f;
  Floats series = r * (1.0f / 5040) + 1.0f / 720;
  constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  LING_UNROLL for (float term : kTerms) series = series * r + term;
  const Floats result = series * Floats((Words(shifted) + 127) << 23);
  return x < -87.0f ? Floats{} : result;
}

// Bytes and 16-bit values, each widened to a lane. GCC does this poorly by itself.
#if LING_LANES == 16
LING_INLINE Words LoadBytes(const void* from) {
  return Words(_mm512_maskz_cvtepu8_epi32(0xffff, Load<__m128i>(from)));
}
LING_INLINE Words LoadHalves(const void* from) {
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, Load<__m256i>(from)));
}
#elif LING_LANES == 8
LING_INLINE Words LoadBytes(const void* from) {
  return Words(_mm256_cvtepu8_epi32(__m128i{Load<long long>(from), 0}));
}
LING_INLINE Words LoadHalves(const void* from) {
  return Words(_mm256_cvtepu16_epi32(Load<__m128i>(from)));
}
#else
LING_INLINE Words LoadBytes(const void* from) {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(Load<Bytes>(from), Words);
}
LING_INLINE Words LoadHalves(const void* from) {
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(Load<Halves>(from), Words);
}
#endif

// Sums of neighbouring products. In MultiplyBytes, `a` is unsigned.
#if LING_LANES == 16
LING_INLINE Ints MultiplyShorts(Shorts a, Shorts b) {
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
LING_INLINE Shorts MultiplyBytes(Words a, Words b) {
  return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
// `table` repeats every 16 bytes.
LING_INLINE Words LookUpBytes(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}
#elif LING_LANES == 8
LING_INLINE Ints MultiplyShorts(Shorts a, Shorts b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
LING_INLINE Shorts MultiplyBytes(Words a, Words b) {
  return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
LING_INLINE Words LookUpBytes(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}
#endif

// Makes the compiler finish a sum here and now. Left to reorder them, GCC spills registers.
template <class T>
LING_INLINE T Materialised(T x) {
#if LING_LANES > 4 && !defined(LING_SIMULATED)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// Each lane's sum of products, added to `sums`. Without the dot instructions, sums of bytes stay
// as two 16-bit halves until FinishBytes.
#ifdef LING_INTEGER_DOTS
LING_INLINE Ints AddShorts(Ints sums, Shorts a, Shorts b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
LING_INLINE Ints AddBytes(Ints sums, Words a, Words b) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
LING_INLINE Ints FinishBytes(Ints sums) { return sums; }
#elif LING_LANES > 4
LING_INLINE Ints AddShorts(Ints sums, Shorts a, Shorts b) {
  return Materialised(sums + MultiplyShorts(a, b));
}
LING_INLINE Ints AddBytes(Ints sums, Words a, Words b) {
  return Ints(Materialised(Shorts(sums) + MultiplyBytes(a, b)));
}
LING_INLINE Ints FinishBytes(Ints sums) { return MultiplyShorts(Shorts(sums), Shorts{} + 1); }
#endif

#ifdef LING_BFLOAT_DOTS
LING_INLINE Floats AddBfloats(Floats sums, Words a, Words b) {
  return Floats(_mm512_dpbf16_ps(__m512(sums), __m512bh(a), __m512bh(b)));
}
#endif

}  // namespace
}  // namespace ling
