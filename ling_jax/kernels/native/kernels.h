// The single-threaded kernels, as a table that is compiled once for each instruction set.
//
// What is compiled that way must use no template of the standard library: the linker would keep
// one copy of it, which might be the one that needs AVX-512.
#pragma once

#include <stdint.h>

namespace ling {

// A matrix is held in panels of this many rows, interleaved by 32-bit words. So a vector holds a
// word from each of several rows, whatever its width, and a product needs no sum across lanes.
inline constexpr int kPanel = 16;
// The inputs whose products are summed as integers. Every block of scales is a whole number of
// them.
inline constexpr int kGroup = 32;

// As in weight.py. Here kW8a8 always has a symmetric scale for each token.
enum class Format : int { kFloat32, kBfloat16, kFp8, kMxfp4, kInt8, kInt4, kW8a8 };

struct Matrix {
  Format format;
  const char* data;
  const char* scales;
  int64_t outputs, inputs;
  int64_t row_bytes, scale_size;
  int64_t block_rows, scale_columns;  // scales are interleaved too, if each row has its own
  int64_t group_shift;                // from a group of inputs to its column of scales
};

// How activations are held while they are multiplied.
enum class Operand : int {
  kFloat32,
  kRounded,   // to bfloat16, as float32
  kBfloat16,  // as itself
  kInt16,     // with a scale for the whole row
  kInt8,      // with a scale for each group
  kSteps,     // W8A8's whole numbers, with a scale for the whole row
};

// out[row * stride + column - first], for columns from `first` up to `last`.
struct Product {
  const Matrix* matrix;
  Operand operand;
  const char* const* rows;
  int64_t count, first, last;
  float* out;
  int64_t stride;
};

// One head of one sequence. The inputs of a token lie `heads` heads after those of the last.
struct DeltaRule {
  const float *q, *k, *v, *g, *beta;
  float *state, *out;
  int64_t tokens, heads, key, value;
  bool is_fresh;
};
inline constexpr int kDeltaTokens = 32;  // in a block

// A tile of the queries of one sequence and one key-value head. Queries are (token, head) pairs.
// Each sees the keys from `first_key` to its own position, and none from `last_key` on. Keys are
// numbered among those that this rank holds, in pages that are `ways` pages apart.
struct Attention {
  const float* q;            // of the group's first head, for the sequence's token at `position`
  float *out, *log_sums;     // likewise
  int64_t group;             // the query heads that share the key-value head
  int64_t heads, out_heads;  // how many heads apart the tokens lie in `q`, and in the results
  int64_t position, first_query, queries;

  const void* pages;  // the key-value head's first entry in the pool
  const int32_t* table;
  int64_t page_size, ways, first_key, last_key;
  int64_t entry_stride;       // in elements, from one token's entry to the next
  int64_t width;              // of a query, and of the key with which an entry begins
  int64_t value_start, rank;  // where the value lies in an entry, and its width

  float scale;
  bool is_bfloat16;  // whether the pages are
  bool is_narrow;    // whether the queries were bfloat16, so that the weights may be rounded to it
};
inline constexpr int kAttentionKeys = 48;  // in a block
inline constexpr int kFewQueries = 8;      // the most in a tile that is not worth a panel

// Returns how many heads a tile's query lies after the first, if tokens are `heads` apart.
static inline int64_t PlaceOf(const Attention& work, int64_t query, int64_t heads) {
  const int64_t pair = work.first_query + query;
  return pair / work.group * heads + pair % work.group;
}

// Returns the number of channels that an entry's key and value cover.
static inline int64_t EntryWidth(const Attention& work) {
  const int64_t value_end = work.value_start + work.rank;
  return value_end > work.width ? value_end : work.width;
}

// Returns how many of the keys before a position this rank holds.
static inline int64_t KeysBefore(int64_t position, int64_t page_size, int64_t ways) {
  const int64_t span = ways * page_size, rest = position % span;
  return position <= 0 ? 0 : position / span * page_size + (rest < page_size ? rest : page_size);
}

// A row-major matrix, of bfloat16 or else float32, times a vector on its left or right.
struct VectorProduct {
  const char* matrix;
  const float* x;
  float* out;
  int64_t rows, columns;
  bool is_bfloat16, sums_rows;
};

// Some channels of one sequence's causal convolution, followed by SiLU. Rows are `stride` apart.
struct Convolution {
  const float *x, *taps;  // the last tap meets the current token
  float *history, *out;   // the history has the `reach` tokens before, and is brought up to date
  int64_t tokens, reach, channels, stride;
  bool is_fresh;
};

// One token's heads, with the cosine and the sine of each pair of channels' angle.
struct Rotation {
  const float *x, *cos, *sin;
  float* out;
  int64_t heads, pairs;
  bool is_interleaved;  // whether a pair's channels are adjacent, and not half a head apart
};

// SwiGLU, or else situ. An infinite cap is no cap.
struct Activation {
  bool is_situ;
  float gate_cap, up_cap;
};

struct Kernels {
  Operand (*operand_for)(Format, bool is_narrow);
  void (*prepare)(Operand, const float* x, int64_t inputs, char* row);
  void (*multiply)(const Product&);
  void (*activate)(const float* gates, const float* ups, Activation, int64_t size, float* out);
  void (*add_scaled)(const float* x, float factor, int64_t size, float* out);
  void (*rms_norm)(const float* x, const float* weight, float epsilon, int64_t size, float* out);
  void (*rotate)(const Rotation&);
  void (*convolve)(const Convolution&);
  void (*delta_rule)(const DeltaRule&, float* scratch);
  void (*attend)(const Attention&, float* scratch);
  void (*vector_product)(const VectorProduct&);
  void (*quantise)(Format, const void* values, bool is_bfloat16, int64_t groups, uint8_t* data,
                   uint16_t* scales);
};

// Those of the instruction set in use.
const Kernels& ChosenKernels();

}  // namespace ling
