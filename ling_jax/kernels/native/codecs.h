// How each format's words and scales become float32.
#pragma once

#include "simd.h"

namespace ling {
namespace {

// From a small float whose sign is the word's top bit.
template <int kExponentBits, int kMantissaBits>
LING_INLINE Floats FromMinifloat(Words top) {
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1, kBits = kExponentBits + kMantissaBits;
  const Words size = top << 1 >> (32 - kBits) << (23 - kMantissaBits);
  // Read as a normal number, a subnormal one comes out half way to the least normal one.
  const Floats normal = Floats(size + ((127 - kBias) << 23));
  const Floats subnormal = 2 * normal - 2.0f / (1 << kBias);
  return Floats(Words(AtMost(normal, subnormal)) | (top & 0x80000000));
}

// Element `i` of each word.
template <Format kFormat>
LING_INLINE Floats Decode(Words words, int i) {
  switch (kFormat) {
    case Format::kFloat32: return Floats(words);
    case Format::kBfloat16: return Floats(i ? words & 0xffff0000 : words << 16);
    case Format::kFp8: return FromMinifloat<4, 3>(words << (24 - 8 * i));
    case Format::kMxfp4: return FromMinifloat<2, 1>(words << (28 - 4 * i));
    case Format::kW8a8:
    case Format::kInt8: return ToFloats(Ints(words << (24 - 8 * i)) >> 24);
    case Format::kInt4: return ToFloats(Ints((words ^ 0x88888888) << (28 - 4 * i)) >> 28);
  }
}

constexpr int ElementsInWord(Format format) {
  constexpr int kCounts[] = {1, 2, 4, 8, 4, 8, 4};
  return kCounts[int(format)];
}

// Where the scales of a vector of outputs begin.
LING_INLINE const char* ScalesOf(const Matrix& matrix, int64_t output) {
  const int64_t first = matrix.block_rows == 1
                            ? output / kPanel * kPanel * matrix.scale_columns + output % kPanel
                            : output / matrix.block_rows * matrix.scale_columns;
  return matrix.scales + first * matrix.scale_size;
}

template <Format kFormat>
LING_INLINE Floats LoadScales(const Matrix& matrix, const char* scales, int64_t group) {
  const int64_t column = group >> matrix.group_shift;
  if (kFormat == Format::kFp8 && matrix.block_rows > 1)
    return Splat(Load<float>(scales + 4 * column));
  __builtin_prefetch(scales + kPanel * (column + 8) * matrix.scale_size);
  if (kFormat == Format::kMxfp4) return Floats(LoadBytes(scales + kPanel * column) << 23);
  if (matrix.scale_size == 4) return Load<Floats>(scales + 4 * kPanel * column);
  return Floats(LoadHalves(scales + 2 * kPanel * column) << 16);
}

}  // namespace
}  // namespace ling
