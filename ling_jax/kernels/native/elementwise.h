// Activations, RMS normalisation, RoPE's rotation and KDA's short convolution.
#pragma once

#include "simd.h"

namespace ling {
namespace {

LING_INLINE Floats Silu(Floats x) { return x / (1 + Exp(-x)); }

// Near zero the quotient would lose its leading digits, so a series takes over.
LING_INLINE Floats Tanh(Floats x) {
  const Floats square = x * x;
  Floats series = square * (62.0f / 2835) - 17.0f / 315;
  constexpr float kTerms[] = {2.0f / 15, -1.0f / 3, 1.0f};
  LING_UNROLL for (float term : kTerms) series = series * square + term;
  return square < 0.09f ? x * series : 1 - 2 / (1 + Exp(2 * x));
}

LING_INLINE Floats CapSmoothly(Floats x, float cap) {
  return __builtin_isinf(cap) ? x : cap * Tanh(x / cap);
}

LING_INLINE Floats Situ(Floats gate, Floats up, Activation activation) {
  const Floats opened = CapSmoothly(gate, activation.gate_cap) / (1 + Exp(-gate));
  return opened * CapSmoothly(up, activation.up_cap);
}

// The gate is capped after SiLU, from above only, and `up` on both sides.
LING_INLINE Floats SwiGlu(Floats gate, Floats up, Activation activation) {
  const Floats most = Splat(activation.up_cap);
  return AtMost(Silu(gate), Splat(activation.gate_cap)) * AtLeast(AtMost(up, most), -most);
}

void Activate(const float* gates, const float* ups, Activation activation, int64_t size,
              float* out) {
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats gate = Load<Floats>(gates + i), up = Load<Floats>(ups + i);
    Store(out + i, activation.is_situ ? Situ(gate, up, activation) : SwiGlu(gate, up, activation));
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
