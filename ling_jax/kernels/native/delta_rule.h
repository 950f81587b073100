// KDA's recurrence, token by token in float32. It is exact for any gate.
#pragma once

#include "simd.h"

namespace ling {
namespace {

// Value channels are independent, so a strip of the state stays in L1 for a block of tokens.
constexpr int kStripVectors = kRegisters == 32 ? 4 : 2;
constexpr int kStrip = kStripVectors * kLanes;

// One pass over the strip writes a token, reads its output, and then decays the state and recalls
// the key for the next.
LING_INLINE void RunStrip(const DeltaRule& head, int64_t first, int64_t tokens, int64_t channel,
                          const float* inputs, Floats* strip) {
  const int64_t key = head.key;
  auto width = [&](int v) { return head.value - channel - v * kLanes; };
  auto each = [&](auto action) { LING_UNROLL for (int v = 0; v < kStripVectors; ++v) action(v); };
  auto each_real = [&](auto action) { each([&](int v) { width(v) > 0 ? action(v) : void(); }); };

  Floats recalled[kStripVectors] = {};
  for (int64_t i = 0; i < key; ++i) {
    Floats* row = strip + i * kStripVectors;
    const float* stored = head.state + i * head.value + channel;
    each([&](int v) {
      const bool is_zero = width(v) <= 0 || (head.is_fresh && first == 0);
      row[v] = is_zero ? Floats{} : LoadPart(stored + v * kLanes, width(v)) * inputs[2 * key + i];
      recalled[v] += row[v] * inputs[key + i];
    });
  }
  for (int64_t token = first; token < first + tokens; ++token, inputs += 3 * key) {
    const float *q = inputs, *k = q + key, *next_k = k + 3 * key, *next_decay = next_k + key;
    const int64_t place = token * head.heads * head.value + channel;
    Floats delta[kStripVectors] = {}, out[kStripVectors] = {};
    each_real([&](int v) {
      const Floats value = LoadPart(head.v + place + v * kLanes, width(v));
      delta[v] = (value - recalled[v]) * head.beta[token * head.heads];
      recalled[v] = Floats{};
    });
    for (int64_t i = 0; i < key; ++i) {
      Floats* row = strip + i * kStripVectors;
      const Floats k_i = Splat(k[i]), q_i = Splat(q[i]);
      const Floats decay = Splat(next_decay[i]), next_k_i = Splat(next_k[i]);
      each([&](int v) {
        const Floats written = row[v] + delta[v] * k_i, decayed = written * decay;
        out[v] += written * q_i;
        recalled[v] += decayed * next_k_i;
        row[v] = decayed;
      });
    }
    each_real([&](int v) { StorePart(head.out + place + v * kLanes, out[v], width(v)); });
  }
  for (int64_t i = 0; i < key; ++i) {
    float* stored = head.state + i * head.value + channel;
    each_real(
        [&](int v) { StorePart(stored + v * kLanes, strip[i * kStripVectors + v], width(v)); });
  }
}

// The same sums for a single token, in two passes along the state where it lies. Its time is that
// of fetching the state, which strips would take out of order.
LING_INLINE void RunToken(const DeltaRule& head, const float* inputs, Floats* scratch) {
  const int64_t key = head.key, vectors = head.value / kLanes;
  const float *q = inputs, *k = q + key, *decay = k + key;
  Floats *const delta = scratch, *const out = delta + vectors;
  for (int64_t v = 0; v < 2 * vectors; ++v) scratch[v] = Floats{};
  float* stored = head.state;
  for (int64_t i = 0; i < key; ++i) {
    const Floats decay_i = Splat(decay[i]), k_i = Splat(k[i]);
    for (int64_t v = 0; v < vectors; ++v, stored += kLanes) {
      __builtin_prefetch(stored + 512);
      const Floats decayed = Load<Floats>(stored) * decay_i;
      Store(stored, decayed);
      delta[v] += decayed * k_i;
    }
  }
  for (int64_t v = 0; v < vectors; ++v) {
    delta[v] = (Load<Floats>(head.v + v * kLanes) - delta[v]) * *head.beta;
  }
  stored = head.state;
  for (int64_t i = 0; i < key; ++i) {
    const Floats k_i = Splat(k[i]), q_i = Splat(q[i]);
    for (int64_t v = 0; v < vectors; ++v, stored += kLanes) {
      const Floats written = Load<Floats>(stored) + delta[v] * k_i;
      Store(stored, written);
      out[v] += written * q_i;
    }
  }
  for (int64_t v = 0; v < vectors; ++v) Store(head.out + v * kLanes, out[v]);
}

// `scratch` holds a strip, and then q, k and the decay for each token of a block and one more.
void RunDeltaRule(const DeltaRule& head, float* scratch) {
  const int64_t key = head.key;
  float* const inputs = scratch + key * kStrip;
  const float scale = 1 / __builtin_sqrtf(key);
  for (int64_t first = 0; first < head.tokens; first += kDeltaTokens) {
    const int64_t tokens = Least(kDeltaTokens, head.tokens - first);
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t place = (first + token) * head.heads * key;
      for (int64_t i = 0; i < key; i += kLanes) {
        float* to = inputs + 3 * key * token + i;
        StorePart(to, LoadPart(head.q + place + i, key - i) * scale, key - i);
        StorePart(to + key, LoadPart(head.k + place + i, key - i), key - i);
        StorePart(to + 2 * key, Exp(LoadPart(head.g + place + i, key - i)), key - i);
      }
    }
    if (head.tokens == 1 && !head.is_fresh && head.value % kLanes == 0 &&
        2 * head.value <= key * kStrip) {
      return RunToken(head, inputs, reinterpret_cast<Floats*>(scratch));
    }
    for (int64_t i = 0; i < 3 * key; ++i) inputs[3 * key * tokens + i] = 1;  // no decay at the end
    for (int64_t channel = 0; channel < head.value; channel += kStrip) {
      RunStrip(head, first, tokens, channel, inputs, reinterpret_cast<Floats*>(scratch));
    }
  }
}

}  // namespace
}  // namespace ling
