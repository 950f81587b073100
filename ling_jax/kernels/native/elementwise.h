// Activations, and KDA's short convolution.
#pragma once

#include "simd.h"

namespace ling {
namespace {

LING_INLINE Floats Silu(Floats x) { return x / (1 + Exp(-x)); }

// The limit caps the gate after SiLU, from above only, and `up` on both sides.
void SwiGlu(const float* gate, const float* up, float limit, int64_t size, float* out) {
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats x = Load<Floats>(gate + i), most = Splat(limit);
    const Floats limited = AtLeast(AtMost(Load<Floats>(up + i), most), -most);
    Store(out + i, AtMost(Silu(x), most) * limited);
  }
}

void AddScaled(const float* x, float factor, int64_t size, float* out) {
  for (int64_t i = 0; i < size; ++i) out[i] += x[i] * factor;
}

void Convolve(const Convolution& work) {
  const int64_t reach = work.reach, stride = work.stride, channels = work.channels;
  for (int64_t row = 0; row < reach && work.is_fresh; ++row) {
    __builtin_memset(work.history + row * stride, 0, 4 * channels);
  }
  auto input = [&](int64_t token) {
    return token < 0 ? work.history + (reach + token) * stride : work.x + token * stride;
  };
  for (int64_t token = 0; token < work.tokens; ++token) {
    for (int64_t i = 0; i < channels; i += kLanes) {
      Floats sum{};
      for (int64_t tap = 0; tap <= reach; ++tap) {
        sum += LoadPart(input(token - reach + tap) + i, channels - i) *
               LoadPart(work.taps + tap * stride + i, channels - i);
      }
      StorePart(work.out + token * stride + i, Silu(sum), channels - i);
    }
  }
  for (int64_t row = 0; row < reach; ++row) {
    __builtin_memcpy(work.history + row * stride, input(work.tokens - reach + row), 4 * channels);
  }
}

}  // namespace
}  // namespace ling
