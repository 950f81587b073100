// Rounds weights to the nearest step of their group's scale. Every instruction set agrees.
#pragma once

#include "operands.h"

namespace ling {
namespace {

template <Format kFormat>
LING_INLINE void QuantiseGroup(const float* x, uint8_t* data, uint16_t& stored_scale) {
  constexpr bool kIsInt4 = kFormat == Format::kInt4;
  const float largest = LargestSize(x, kGroup);
  int is_positive = 0;
  for (int i = 0; i < kGroup; ++i) is_positive |= x[i] == largest;
  // Four bits reach -8 but only 7, so the scale's sign sends the extreme value to the longer side.
  stored_scale = RoundedBits(largest / (kIsInt4 ? is_positive ? -8 : 8 : 127)) >> 16;
  if (largest < 1e-30f) stored_scale = 0;
  const float scale = stored_scale ? FromBfloat16(stored_scale) : 1;
  constexpr float kLeast = kIsInt4 ? -8 : -127, kMost = kIsInt4 ? 7 : 127;
  uint8_t steps[kGroup];
  for (int i = 0; i < kGroup; ++i) {
    const float step = x[i] / scale;
    steps[i] = Nearest(step < kLeast ? kLeast : step > kMost ? kMost : step) + 8 * kIsInt4;
  }
  for (int i = 0; i < (kIsInt4 ? kGroup / 2 : kGroup); ++i) {
    data[i] = kIsInt4 ? steps[2 * i] | steps[2 * i + 1] << 4 : steps[i];
  }
}

void Quantise(Format format, const void* values, bool is_bfloat16, int64_t groups, uint8_t* data,
              uint16_t* scales) {
  for (int64_t group = 0; group < groups; ++group) {
    float wide[kGroup];
    const uint16_t* narrow = static_cast<const uint16_t*>(values) + group * kGroup;
    for (int i = 0; i < kGroup && is_bfloat16; ++i) wide[i] = FromBfloat16(narrow[i]);
    const float* x = is_bfloat16 ? wide : static_cast<const float*>(values) + group * kGroup;
    format == Format::kInt4
        ? QuantiseGroup<Format::kInt4>(x, data + group * kGroup / 2, scales[group])
        : QuantiseGroup<Format::kInt8>(x, data + group * kGroup, scales[group]);
  }
}

}  // namespace
}  // namespace ling
