// Activations, RMS normalisation, RoPE's rotation and KDA's short convolution.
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

void RmsNorm(const float* x, const float* weight, float epsilon, int64_t size, float* out) {
  Floats squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats values = LoadPart(x + i, size - i);
    squares += values * values;
  }
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += squares[lane];
  const float factor = 1 / __builtin_sqrtf(total / size + epsilon);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * factor * weight[i];
}

template <bool kIsInterleaved>
void RotateHeads(const Rotation& work) {
  const int64_t pairs = work.pairs, partner = kIsInterleaved ? 1 : pairs;
  for (int64_t head = 0; head < work.heads; ++head) {
    const float* const x = work.x + 2 * head * pairs;
    float* const out = work.out + 2 * head * pairs;
#pragma omp simd
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t i = kIsInterleaved ? 2 * pair : pair;
      const float first = x[i], second = x[i + partner];
      out[i] = first * work.cos[pair] - second * work.sin[pair];
      out[i + partner] = second * work.cos[pair] + first * work.sin[pair];
    }
  }
}

void Rotate(const Rotation& work) {
  work.is_interleaved ? RotateHeads<true>(work) : RotateHeads<false>(work);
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
