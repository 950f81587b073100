// Tile types and small helpers for an exported kernel.
#pragma once

#include <pto/pto-inst.hpp>

// Every core's function takes all of its kernel's arrays, and reads its prefetched scalars,
// whether or not it uses them.
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"

// CANN compiles a source three times: for the vector core, for the cube core and for the host. The
// PTO headers declare no tiles for the host.
#if defined(__CCE_AICORE__) || defined(__CPU_SIM) || defined(__COSTMODEL)
#define HAS_TILES 1
#else
#define HAS_TILES 0
#endif

// Only CANN's compiler reads this syntax. Another must be given its own definition.
#ifndef LAUNCH
#define LAUNCH(kernel, groups, stream) kernel<<<groups, nullptr, stream>>>
#endif

#if HAS_TILES

using namespace pto;

// Tiles give their size in memory, then how much of that is valid.
template <class T, int Rows, int Columns, int ValidRows, int ValidColumns>
using Ub = Tile<TileType::Vec, T, Rows, Columns, BLayout::RowMajor, ValidRows, ValidColumns>;
template <class T, int Rows, int Columns, int ValidRows, int ValidColumns>
using UbColumn = Tile<TileType::Vec, T, Rows, Columns, BLayout::ColMajor, ValidRows, ValidColumns>;
template <class T, int Rows, int Columns, int ValidRows, int ValidColumns>
using L1 = Tile<TileType::Mat, T, Rows, Columns, BLayout::ColMajor, ValidRows, ValidColumns,
                SLayout::RowMajor>;
// The bytes of an L1 tile, read as its transpose.
template <class T, int Rows, int Columns, int ValidRows, int ValidColumns>
using L1Transposed = Tile<TileType::Mat, T, Rows, Columns, BLayout::RowMajor, ValidRows,
                          ValidColumns, SLayout::ColMajor>;

template <class T, int Rows, int Columns, int RowStride>
using Window = GlobalTensor<T, Shape<1, 1, 1, Rows, Columns>, Stride<1, 1, 1, RowStride, 1>>;

template <int RowStride, class TileT, class T>
AICORE inline void load(TileT& tile, __gm__ T* start) {
  Window<T, TileT::ValidRow, TileT::ValidCol, RowStride> window(start);
  TLOAD(tile, window);
}

// A store may add to what is there, or multiply by a float32 with these bits.
struct Add {};
struct Scale {
  uint32_t bits;
};

template <class WindowT, class TileT>
AICORE inline void put(WindowT& window, TileT& tile) {
  TSTORE(window, tile);
}

template <class WindowT, class TileT>
AICORE inline void put(WindowT& window, TileT& tile, Add) {
  TSTORE<TileT, WindowT, AtomicType::AtomicAdd>(window, tile);
}

template <class WindowT, class TileT>
AICORE inline void put(WindowT& window, TileT& tile, Scale scale) {
  constexpr uint64_t kIsSignedByte = uint64_t(sizeof(typename WindowT::DType) == 1) << 46;
  TSTORE(window, tile, kIsSignedByte | scale.bits);
}

template <int RowStride, class TileT, class T, class... How>
AICORE inline void store(__gm__ T* start, TileT& tile, How... how) {
  Window<T, TileT::ValidRow, TileT::ValidCol, RowStride> window(start);
  put(window, tile, how...);
}

// A transfer that may hang over its array's edge moves only the rows and columns that are inside.
template <class TileT, int RowStride, class T>
AICORE inline void load_edge(uint32_t address, __gm__ T* start, int rows, int columns) {
  if (rows <= 0 || columns <= 0) return;
  TileT tile(rows, columns);
  TASSIGN(tile, address);
  Window<T, -1, -1, RowStride> window(start, Shape<1, 1, 1, -1, -1>(rows, columns));
  TLOAD(tile, window);
}

template <class TileT, int RowStride, class T, class... How>
AICORE inline void store_edge(__gm__ T* start, uint32_t address, int rows, int columns,
                              How... how) {
  if (rows <= 0 || columns <= 0) return;
  TileT tile(rows, columns);
  TASSIGN(tile, address);
  Window<T, -1, -1, RowStride> window(start, Shape<1, 1, 1, -1, -1>(rows, columns));
  put(window, tile, how...);
}

// Brings a window into L2. It passes through the tile, as many rows at a time as that has.
template <int RowStride, class TileT, class T>
AICORE inline void prefetch(TileT& tile, __gm__ T* start, int rows, int columns) {
  if (rows <= 0 || columns <= 0) return;
  Window<T, -1, -1, RowStride> window(start, Shape<1, 1, 1, -1, -1>(rows, columns));
  TPREFETCH(tile, window);
}

// Mode 2: the cube's signal reaches both vector cores, and it waits for both of theirs.
template <pipe_t Pipe>
AICORE inline void signal_core(int id) {
  ffts_cross_core_sync(Pipe, 1 | 2 << 4 | id << 8);
}

// Scalar arithmetic, with XLA's results in the edge cases.
namespace scalar {

template <class T>
AICORE inline T min(T a, T b) {
  return a < b || a != a ? a : b;
}
template <class T>
AICORE inline T max(T a, T b) {
  return a > b || a != a ? a : b;
}
AICORE inline int32_t div(int64_t a, int64_t b) { return b ? a / b : -1; }
AICORE inline int32_t rem(int64_t a, int64_t b) { return b ? a % b : a; }
AICORE inline int32_t shl(uint32_t a, uint32_t b) { return b < 32 ? a << b : 0; }
AICORE inline int32_t shr(int32_t a, uint32_t b) { return a >> (b < 32 ? b : 31); }

AICORE inline int32_t to_int(float x) {
  return x != x ? 0 : x >= 0x1p31f ? INT32_MAX : x <= -0x1p31f ? INT32_MIN : int32_t(x);
}

AICORE inline float read_bfloat16(__gm__ bfloat16_t* place) {
  union {
    uint32_t bits;
    float value;
  } wide{uint32_t(*(__gm__ uint16_t*)place) << 16};
  return wide.value;
}

// For a value that another core has just written, which this core's data cache may not hold.
template <class T>
AICORE inline T read_fresh(__gm__ T* place) {
#ifdef __CCE_AICORE__
  dcci(place, SINGLE_CACHE_LINE);
#endif
  return *(volatile __gm__ T*)place;
}

}  // namespace scalar

#endif  // HAS_TILES
