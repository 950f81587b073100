// Attention for many queries. A panel of them lies across the lanes, so no step sums across lanes.
#pragma once

#include "attention_pages.h"

namespace ling {
namespace {

struct Across {  // a word for each query of a panel
  Floats part[kPanelVectors];
};
constexpr int kOuterRows = kLanes == 16 ? 12 : 6, kPanelsTogether = kLanes == 16 ? 2 : 1;

LING_INLINE float& Lane(Across& x, int64_t lane) { return reinterpret_cast<float*>(&x)[lane]; }

// A block of the cache, copied into the words in which the products read it. Strides count words.
struct KeyBlock {
  const float *keys, *values;
  int64_t key_stride, value_stride;
};

// The two kinds of operand follow. In this one, each word is a float32.
struct SingleFloats {
  static constexpr int kInWord = 1;

  static LING_INLINE Floats AddProducts(Floats sums, Floats panel, const float* word) {
    return sums + panel * *word;
  }

  static LING_INLINE void PackQuery(const float* q, float* word) { *word = *q; }

  static LING_INLINE void PackWeights(Across*, int64_t) {}

  static KeyBlock PackKeys(const Attention& work, int64_t first, int64_t count, float* words) {
    work.is_bfloat16 ? Widen<uint16_t>(work, first, count, words)
                     : Widen<float>(work, first, count, words);
    return {words, words + work.value_start, EntryWidth(work), EntryWidth(work)};
  }

  template <class Stored>
  static void Widen(const Attention& work, int64_t first, int64_t count, float* words) {
    const Stored* entries[kAttentionKeys];
    FindEntries(work, first, count, entries);
    const int64_t width = EntryWidth(work);
    for (int64_t key = 0; key < count; ++key, words += width) {
      const Stored* const entry = entries[key];
      for (int64_t i = 0; i < width; ++i) {
        words[i] = sizeof(Stored) == 2 ? FromBfloat16(entry[i]) : entry[i];
      }
    }
  }
};

#ifdef LING_BFLOAT_DOTS
// Each word is two bfloat16s: two channels of a query or a key, or two keys' weights or values.
struct BfloatPairs {
  static constexpr int kInWord = 2;

  static LING_INLINE Floats AddProducts(Floats sums, Floats panel, const float* word) {
    return AddBfloats(sums, Words(panel), SplatWord(word));
  }

  // The queries were bfloat16 before they were widened, so this loses nothing.
  static LING_INLINE void PackQuery(const float* q, float* word) {
    Store(word, Load<uint32_t>(q) >> 16 | Load<uint32_t>(q + 1));
  }

  static LING_INLINE void PackWeights(Across* weights, int64_t count) {
    if (count % 2) weights[count] = {};
    for (int64_t key = 0; key < count; key += 2) {
      const Words even = Words(weights[key].part[0]) + 0x8000;
      const Words odd = Words(weights[key + 1].part[0]) + 0x8000;
      weights[key / 2].part[0] = Floats(even >> 16 | (odd & 0xffff0000));
    }
  }

  static KeyBlock PackKeys(const Attention& work, int64_t first, int64_t count, float* words) {
    const uint16_t* entries[kAttentionKeys + 1];
    FindEntries(work, first, count, entries);
    entries[count] = entries[count - 1];  // completes the last pair, with a weight of zero
    const int64_t key_words = work.width / 2, rank = work.rank;
    float* const values = words + kAttentionKeys * key_words;
    for (int64_t key = 0; key < count; ++key) {
      __builtin_memcpy(words + key * key_words, entries[key], 4 * key_words);
    }
    for (int64_t key = 0; key < count; key += 2) {
      const uint16_t* const even = entries[key] + work.value_start;
      const uint16_t* const odd = entries[key + 1] + work.value_start;
      uint32_t* const pairs = reinterpret_cast<uint32_t*>(values) + key / 2 * rank;
      int64_t i = 0;
      for (; i + kLanes <= rank; i += kLanes) {
        Store(pairs + i, LoadHalves(even + i) | LoadHalves(odd + i) << 16);
      }
      for (; i < rank; ++i) pairs[i] = even[i] | uint32_t(odd[i]) << 16;
    }
    return {words, values, key_words, rank};
  }
};
#endif

// A sum of outer products. For each of P panels, out[m] becomes out[m] * keep plus the sum over
// steps of panel[step] * x[m * row_stride + step * step_stride].
template <class Operands, int P>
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
        LING_UNROLL for (int v = 0; v < V; ++v) {
          const Floats words = panel[v / kPanelVectors][step].part[v % kPanelVectors];
          sums[m][v] = Operands::AddProducts(sums[m][v], words, x + m * row_stride);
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

// The queries of one panel and their running softmax, as they lie in scratch memory.
struct Panel {
  Across *q, *out, *peak, *total, *visible;  // that last is a count of keys, as integers

  Panel(const Attention& work, Across* scratch, int64_t number)
      : q(scratch + number * (work.width + work.rank + 3)),
        out(q + work.width),
        peak(out + work.rank),
        total(peak + 1),
        visible(total + 1) {}
};

// Turns a block's scores into weights, and returns the factor by which the earlier ones shrink.
Across SoftmaxBlock(const Panel& panel, float scale, int first_key, int count, Across* scores) {
  Across shrink;
  for (int v = 0; v < kPanelVectors; ++v) {
    const Ints visible = Ints(panel.visible->part[v]) - first_key;
    Floats peak = panel.peak->part[v], total{};
    for (int key = 0; key < count; ++key) {
      Floats& score = scores[key].part[v];
      score = key < visible ? score * scale : Splat(-__builtin_inff());
      peak = AtLeast(peak, score);
    }
    for (int key = 0; key < count; ++key) {
      total += scores[key].part[v] = Exp(scores[key].part[v] - peak);
    }
    shrink.part[v] = Exp(panel.peak->part[v] - peak);
    panel.total->part[v] = panel.total->part[v] * shrink.part[v] + total;
    panel.peak->part[v] = peak;
  }
  return shrink;
}

// Adds a block of keys to P panels, from `number` on.
template <class Operands, int P>
void AddBlock(const Attention& work, Across* scores, Across* states, int64_t number,
              const KeyBlock& block, int64_t first, int64_t count) {
  constexpr int kInWord = Operands::kInWord;
  Across shrink[P];
  Outer<Operands, P> score{{}, nullptr, {}, work.width / kInWord, block.key_stride, 1};
  Outer<Operands, P> weigh{{}, shrink, {}, (count + kInWord - 1) / kInWord, 1, block.value_stride};
  for (int p = 0; p < P; ++p) {
    const Panel panel(work, states, number + p);
    score.panel[p] = panel.q;
    weigh.panel[p] = score.out[p] = scores + p * kAttentionKeys;
    weigh.out[p] = panel.out;
  }
  score.Run(block.keys, count);
  for (int p = 0; p < P; ++p) {
    shrink[p] =
        SoftmaxBlock(Panel(work, states, number + p), work.scale, first, count, score.out[p]);
    Operands::PackWeights(score.out[p], count);
  }
  weigh.Run(block.values, work.rank);
}

// `scratch` holds a block's scores for two panels, the panels, and then a block of the cache.
template <class Operands>
void AttendInPanels(const Attention& work, float* scratch) {
  const int64_t panels = (work.queries + kPanel - 1) / kPanel;
  Across* const scores = reinterpret_cast<Across*>(scratch);
  Across* const states = scores + 2 * kAttentionKeys;
  float* const words = reinterpret_cast<float*>(Panel(work, states, panels).q);
  __builtin_memset(states, 0, (words - reinterpret_cast<float*>(states)) * 4);
  for (int64_t query = 0; query < work.queries; ++query) {
    const Panel panel(work, states, query / kPanel);
    const int64_t lane = query % kPanel, query_words = work.width / Operands::kInWord;
    const float* q = work.q + PlaceOf(work, query, work.heads) * work.width;
    for (int64_t i = 0; i < query_words; ++i) {
      Operands::PackQuery(q + i * Operands::kInWord, &Lane(panel.q[i], lane));
    }
    Lane(*panel.peak, lane) = kNoPeak;
    Store(&Lane(*panel.visible, lane), VisibleKeys(work, query));
  }
  for (int64_t first = work.first_key; first < work.last_key; first += kAttentionKeys) {
    const int64_t count = Least(kAttentionKeys, work.last_key - first);
    const KeyBlock block = Operands::PackKeys(work, first, count, words);
    int64_t number = 0;
    for (; number + kPanelsTogether <= panels; number += kPanelsTogether) {
      AddBlock<Operands, kPanelsTogether>(work, scores, states, number, block, first, count);
    }
    if (number < panels) AddBlock<Operands, 1>(work, scores, states, number, block, first, count);
  }
  for (int64_t query = 0; query < work.queries; ++query) {
    const Panel panel(work, states, query / kPanel);
    const int64_t lane = query % kPanel;
    WriteResult(work, query, &Lane(*panel.out, lane), kPanel, Lane(*panel.peak, lane),
                Lane(*panel.total, lane));
  }
}

}  // namespace
}  // namespace ling
