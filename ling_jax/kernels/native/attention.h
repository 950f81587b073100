// Latent attention with an online softmax. A panel of queries lies across the lanes, so the
// latents are read as they are cached, and no step sums across lanes.
#pragma once

#include "simd.h"

namespace ling {
namespace {

struct Across {  // a value for each query of a panel
  Floats part[kPanelVectors];
};
constexpr int kOuterRows = kLanes == 16 ? 12 : 6, kPanelsTogether = kLanes == 16 ? 2 : 1;

// For each of P panels: out[m] = out[m] * keep + the sum over steps of panel[step] *
// x[m * row_stride + step * step_stride]
template <int P>
struct Outer {
  static constexpr int V = P * kPanelVectors;
  const Across *panel[P], *keep;  // with no `keep`, it starts from zero
  Across* out[P];
  int64_t steps, row_stride, step_stride;

  template <int M>
  LING_INLINE void Rows(const float* x, int64_t row) const {
    auto result = [&](int m, int v) -> Floats& {
      return out[v / kPanelVectors][row + m].part[v % kPanelVectors];
    };
    Floats sums[M][V];
    LING_UNROLL for (int m = 0; m < M; ++m) {
      LING_UNROLL for (int v = 0; v < V; ++v) {
        sums[m][v] =
            keep ? result(m, v) * keep[v / kPanelVectors].part[v % kPanelVectors] : Floats{};
      }
    }
    x += row * row_stride;
    for (int64_t step = 0; step < steps; ++step, x += step_stride) {
      LING_UNROLL for (int m = 0; m < M; ++m) {
        const Floats factor = Splat(x[m * row_stride]);
        LING_UNROLL for (int v = 0; v < V; ++v) {
          sums[m][v] += panel[v / kPanelVectors][step].part[v % kPanelVectors] * factor;
        }
      }
    }
    LING_UNROLL for (int m = 0; m < M; ++m) {
      LING_UNROLL for (int v = 0; v < V; ++v) result(m, v) = sums[m][v];
    }
  }

  LING_INLINE void Run(const float* x, int64_t rows) const {
    int64_t row = 0;
    for (; row + kOuterRows <= rows; row += kOuterRows) Rows<kOuterRows>(x, row);
    for (; row + 4 <= rows; row += 4) Rows<4>(x, row);
    for (; row < rows; ++row) Rows<1>(x, row);
  }
};

// All that is kept for a panel of queries.
struct Panel {
  Across *q, *out, *peak, *total, *seen;  // that last is a count of keys, as integers

  Panel(const Attention& work, Across* scratch, int64_t number)
      : q(scratch + number * (work.width + work.rank + 3)),
        out(q + work.width),
        peak(out + work.rank),
        total(peak + 1),
        seen(total + 1) {}
};

LING_INLINE float& Lane(Across& x, int64_t lane) { return reinterpret_cast<float*>(&x)[lane]; }

void LoadKeys(const Attention& work, int64_t first, int64_t count, float* keys) {
  for (int64_t key = first, run; key < first + count; key += run, keys += run * work.width) {
    const int64_t within = key % work.page_size;
    const int64_t start = (work.table[key / work.page_size] * work.page_size + within) * work.width;
    run = Least(work.page_size - within, first + count - key);
    if (work.is_bfloat16) {
      const uint16_t* latents = reinterpret_cast<const uint16_t*>(work.pages) + start;
      for (int64_t i = 0; i < run * work.width; ++i) keys[i] = FromBfloat16(latents[i]);
    } else {
      __builtin_memcpy(keys, work.pages + 4 * start, 4 * run * work.width);
    }
  }
}

// Turns scores into weights, and gives the factor by which the earlier ones shrink.
Across Soften(const Panel& panel, int first_key, int count, Across* scores) {
  Across shrink;
  for (int v = 0; v < kPanelVectors; ++v) {
    const Ints seen = Ints(panel.seen->part[v]) - first_key;
    Floats peak = panel.peak->part[v], total{};
    for (int key = 0; key < count; ++key) {
      Floats& score = scores[key].part[v];
      score = key < seen ? score : Splat(-__builtin_inff());
      peak = AtLeast(peak, score);
    }
    for (int key = 0; key < count; ++key)
      total += scores[key].part[v] = Exp(scores[key].part[v] - peak);
    shrink.part[v] = Exp(panel.peak->part[v] - peak);
    panel.total->part[v] = panel.total->part[v] * shrink.part[v] + total;
    panel.peak->part[v] = peak;
  }
  return shrink;
}

// Adds a block of keys to P panels, from `number` on.
template <int P>
void AddBlock(const Attention& work, Across* scores, Across* kept, int64_t number,
              const float* keys, int64_t first, int64_t count) {
  Across shrink[P];
  Outer<P> score{{}, nullptr, {}, work.width, work.width, 1};
  Outer<P> weigh{{}, shrink, {}, count, 1, work.width};
  for (int p = 0; p < P; ++p) {
    const Panel panel(work, kept, number + p);
    score.panel[p] = panel.q;
    weigh.panel[p] = score.out[p] = scores + p * kAttentionKeys;
    weigh.out[p] = panel.out;
  }
  score.Run(keys, count);
  for (int p = 0; p < P; ++p) {
    shrink[p] = Soften(Panel(work, kept, number + p), first, count, score.out[p]);
  }
  weigh.Run(keys, work.rank);
}

// `scratch` holds a block's scores for two panels, the panels, and then a block of keys as float32.
void Attend(const Attention& work, float* scratch) {
  const int64_t panels = (work.queries + kPanel - 1) / kPanel;
  Across *const scores = reinterpret_cast<Across*>(scratch), *const kept =
                                                                 scores + 2 * kAttentionKeys;
  float* const keys = reinterpret_cast<float*>(Panel(work, kept, panels).q);
  __builtin_memset(kept, 0, (keys - reinterpret_cast<float*>(kept)) * 4);
  for (int64_t query = 0; query < work.queries; ++query) {
    const Panel panel(work, kept, query / kPanel);
    const float* q = work.q + query * work.width;
    for (int64_t i = 0; i < work.width; ++i) Lane(panel.q[i], query % kPanel) = q[i] * work.scale;
    Lane(*panel.peak, query % kPanel) = -1e30f;
    const int64_t position = work.position + (work.first_query + query) / work.heads;
    Store<int32_t>(&Lane(*panel.seen, query % kPanel),
                   KeysBefore(position + 1, work.page_size, work.ways));
  }
  for (int64_t first = work.first_key; first < work.last_key; first += kAttentionKeys) {
    const int64_t count = Least(kAttentionKeys, work.last_key - first);
    LoadKeys(work, first, count, keys);
    int64_t number = 0;
    for (; number + kPanelsTogether <= panels; number += kPanelsTogether) {
      AddBlock<kPanelsTogether>(work, scores, kept, number, keys, first, count);
    }
    if (number < panels) AddBlock<1>(work, scores, kept, number, keys, first, count);
  }
  for (int64_t query = 0; query < work.queries; ++query) {
    const Panel panel(work, kept, query / kPanel);
    const int64_t lane = query % kPanel;
    const float sum = Lane(*panel.total, lane), total = sum == 0 ? 1 : sum, inverse = 1 / total;
    float* out = work.out + query * work.rank;
    for (int64_t i = 0; i < work.rank; ++i) out[i] = Lane(panel.out[i], lane) * inverse;
    work.log_sums[query] = Lane(*panel.peak, lane) + __builtin_logf(total);
  }
}

}  // namespace
}  // namespace ling
