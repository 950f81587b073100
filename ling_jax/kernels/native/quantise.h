// Quantises weights: chooses each group's scale, and rounds its values to the nearest step.
// Every instruction set gives the same bytes.
#pragma once

#include "operands.h"

namespace ling {
namespace {

constexpr float kLeastSize = 1e-30f;  // a group with no larger value is stored as zeros

LING_INLINE Floats Size(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// Rounds finite values to bfloat16.
LING_INLINE Floats Rounded(Floats x) {
  const Words bits = Words(x);
  return Floats((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// How well scales fit their groups at four bits. The unit of error is the step of plain rounding,
// which is an eighth of the group's largest size.
struct Fit {
  Ints cost;        // the squared errors, each weighted by its value's size, in fixed point
  Ints is_bounded;  // no error exceeds one unit, and at most one exceeds half of it
};

// Each lane holds a group. Fusing a multiplication with an addition would change a rounding on only
// some instruction sets, so the one product that feeds an addition is exact, and sums are integers.
LING_INLINE Fit FitInt4(const Floats (&groups)[kGroup], Floats scale, Floats unit) {
  const Floats per_scale = 1 / scale;
  const Floats per_unit = 1 / unit;
  const Floats to_fixed_point = per_unit * 0x1p14f;
  Ints cost{}, large_errors{};
  for (const Floats& x : groups) {
    const Floats clamped = AtLeast(AtMost(x * per_scale, Splat(7)), Splat(-8));
    const Floats steps = clamped + 0x1.8p23f - 0x1.8p23f;  // rounded to whole numbers
    const Floats error = Size(steps * scale - x) * per_unit;
    cost += __builtin_convertvector(error * error * (Size(x) * to_fixed_point), Ints);
    large_errors -= (error > 0.5f) + (error > 1);  // a true comparison is -1
  }
  return {cost, large_errors <= 1};
}

// Four bits reach -8 but only 7, so a scale's sign sends its group's extreme value to the longer
// side. The search then tries putting that value a little short of the end, or clipping it a
// little. Errors are weighted by size, since large weights tend to meet large activations.
LING_INLINE void ChooseInt4Scales(const float (&values)[kLanes][kGroup], float* scales) {
  constexpr float kExtremeSteps[] = {7.4f, 7.63f, 7.87f, 8.1f, 8.33f, 8.57f, 8.8f};
  Floats groups[kGroup];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < kGroup; ++i) groups[i][lane] = values[lane][i];
  }
  Ints largest_bits{};  // as integers, a NaN is the largest
  for (const Floats& x : groups) {
    largest_bits = Ints(Size(x)) > largest_bits ? Ints(Size(x)) : largest_bits;
  }
  const Floats largest = Floats(largest_bits);
  Floats extreme = largest;
  for (const Floats& x : groups) extreme = x == largest ? -largest : extreme;

  const Floats unit = largest / 8;
  const Floats plain = extreme / 8;
  Floats best = Rounded(plain);
  Ints least_cost = FitInt4(groups, best, unit).cost;
  for (const float steps : kExtremeSteps) {
    const Floats scale = Rounded(extreme / steps);
    const Fit fit = FitInt4(groups, scale, unit);
    const Ints is_better = fit.is_bounded & (fit.cost < least_cost);
    best = is_better ? scale : best;
    least_cost = is_better ? fit.cost : least_cost;
  }
  best = largest < 1e30f ? best : plain;  // or the search may have overflowed, or met a NaN
  Store(scales, largest < kLeastSize ? Floats{} : best);
}

LING_INLINE void ChooseInt8Scales(const float (&values)[kLanes][kGroup], float* scales) {
  for (int group = 0; group < kLanes; ++group) {
    const float largest = LargestSize(values[group], kGroup);
    scales[group] = largest < kLeastSize ? 0 : largest / 127;
  }
}

template <Format kFormat>
LING_INLINE void RoundGroup(const float* x, uint16_t stored_scale, uint8_t* data) {
  constexpr bool kIsInt4 = kFormat == Format::kInt4;
  constexpr float kLeast = kIsInt4 ? -8 : -127, kMost = kIsInt4 ? 7 : 127;
  const float scale = stored_scale ? FromBfloat16(stored_scale) : 1;
  uint8_t steps[kGroup];
  for (int i = 0; i < kGroup; ++i) {
    const float step = x[i] / scale;
    steps[i] = Nearest(step < kLeast ? kLeast : step > kMost ? kMost : step) + 8 * kIsInt4;
  }
  for (int i = 0; i < (kIsInt4 ? kGroup / 2 : kGroup); ++i) {
    data[i] = kIsInt4 ? steps[2 * i] | steps[2 * i + 1] << 4 : steps[i];
  }
}

// Quantises as many groups at a time as a vector has lanes.
void Quantise(Format format, const void* values, bool is_bfloat16, int64_t groups, uint8_t* data,
              uint16_t* scales) {
  const bool is_int4 = format == Format::kInt4;
  float batch[kLanes][kGroup] = {};
  for (int64_t first = 0; first < groups; first += kLanes) {
    const int64_t count = Least(kLanes, groups - first);
    for (int64_t lane = 0; lane < count; ++lane) {
      const int64_t start = (first + lane) * kGroup;
      for (int i = 0; i < kGroup; ++i) {
        batch[lane][i] = is_bfloat16 ? FromBfloat16(static_cast<const uint16_t*>(values)[start + i])
                                     : static_cast<const float*>(values)[start + i];
      }
    }
    float chosen[kLanes];
    is_int4 ? ChooseInt4Scales(batch, chosen) : ChooseInt8Scales(batch, chosen);
    for (int64_t lane = 0; lane < count; ++lane) {
      const int64_t group = first + lane;
      scales[group] = RoundedBits(chosen[lane]) >> 16;
      is_int4 ? RoundGroup<Format::kInt4>(batch[lane], scales[group], data + group * kGroup / 2)
              : RoundGroup<Format::kInt8>(batch[lane], scales[group], data + group * kGroup);
    }
  }
}

}  // namespace
}  // namespace ling
