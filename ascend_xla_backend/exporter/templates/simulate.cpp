// Runs the kernel on the host, through one of two modes of Huawei's PTO headers.
//
//   __CPU_SIM    computes the numbers, with a thread for each core. It ignores flags between pipes.
//   __COSTMODEL  compiles the device's own implementations, and so rejects what is illegal there.
#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <thread>
#include <utility>

#include "arguments.h"
#include "host.h"

#ifdef __CPU_SIM

#include <pto/pto-inst.hpp>

namespace {

// The cross-core flags of the one group that is running.
std::mutex mutex;
std::condition_variable changed;
int signals[2][2][16];       // to the cube or not, vector core, id
thread_local int this_lane;  // negative on the cube core

void ffts_cross_core_sync(pipe_t, int message) {
  const std::lock_guard lock(mutex);
  for (int lane : {0, 1})
    signals[this_lane >= 0][lane][message >> 8] += this_lane < 0 || lane == this_lane;
  changed.notify_all();
}

void wait_flag_dev(int id) {
  std::unique_lock lock(mutex);
  for (int lane : {0, 1}) {
    if (this_lane >= 0 && lane != this_lane) continue;
    int& count = signals[this_lane < 0][lane][id];
    changed.wait(lock, [&] { return count > 0; });
    --count;
  }
}

// The device narrows an accumulator as it stores it, and this simulator cannot.
template <class Window, class Tile>
void store_or_narrow(Window& window, Tile& tile) {
  using T = typename Window::DType;
  if constexpr (sizeof(T) == sizeof(typename Tile::DType)) {
    pto::TSTORE(window, tile);
  } else {
    using Size = pto::Shape<1, 1, 1, -1, -1>;
    const int rows = tile.GetValidRow(), columns = tile.GetValidCol();
    std::vector<float> values(rows * Tile::Cols);
    pto::GlobalTensor<float, Size, pto::Stride<1, 1, 1, Tile::Cols, 1>> wide(values.data(),
                                                                             Size(rows, columns));
    pto::TSTORE(wide, tile);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(&values[row * Tile::Cols], columns, window.data() + row * window.GetStride(3));
    }
  }
}
#define TSTORE store_or_narrow

// The device writes only a tile's valid part. This simulator clears the rest, which may be in use.
template <class Tile, class Window>
void load_valid(Tile& tile, Window& window) {
  if constexpr (Tile::Loc == pto::TileType::Vec) {
    const std::vector<typename Tile::DType> before(tile.data(), tile.data() + Tile::Numel);
    pto::TLOAD(tile, window);
    for (int i = 0; i < Tile::Numel; ++i) {
      if (i / Tile::Cols >= tile.GetValidRow() || i % Tile::Cols >= tile.GetValidCol()) {
        tile.data()[i] = before[i];
      }
    }
  } else {
    pto::TLOAD(tile, window);
  }
}
#define TLOAD load_valid

}  // namespace

#else

// How the headers' own assertions report.
namespace cce {
template <class... T>
void printf(const char* format, T... values) {
  std::fprintf(stderr, format, values...);
}
}  // namespace cce

// This mode wires in only some of the device's instructions. The rest go before its main header.
// clang-format off
#include <pto/common/type.hpp>
#include <pto/costmodel/runtime_stub.hpp>
#include <pto/common/arch_macro.hpp>
#include <pto/common/pto_tile.hpp>
#include <pto/common/constants.hpp>
#include <pto/common/event.hpp>
#include <pto/common/pto_instr_impl.hpp>
namespace pto {
using float16_t = ::half;
using float32_t = float;
}
#include <pto/npu/a2a3/TColExpand.hpp>
#include <pto/npu/a2a3/TColExpandAdd.hpp>
#include <pto/npu/a2a3/TColExpandDiv.hpp>
#include <pto/npu/a2a3/TColExpandMul.hpp>
#include <pto/npu/a2a3/TColExpandSub.hpp>
#include <pto/npu/a2a3/TExpandS.hpp>
#include <pto/npu/a2a3/TRowExpandAdd.hpp>
#include <pto/npu/a2a3/TRowExpandDiv.hpp>
#include <pto/npu/a2a3/TRowExpandMul.hpp>
#include <pto/npu/a2a3/TRowExpandSub.hpp>
#include <pto/pto-inst.hpp>
// clang-format on

// Here a tile's address is used as a pointer, and some instructions read through it.
alignas(512) static char on_core[1 << 20];
#define TASSIGN(tile, address) TASSIGN(tile, uintptr_t(on_core) + (address))

#endif

constexpr event_t EVENT_ID1 = 1, EVENT_ID2 = 2, EVENT_ID3 = 3, EVENT_ID4 = 4, EVENT_ID5 = 5,
                  EVENT_ID6 = 6, EVENT_ID7 = 7;

#include "kernel.h"

namespace {

template <size_t... I>
void run_core(int group, int lane, std::vector<Bytes>& arrays, std::index_sequence<I...>) {
#ifdef __CPU_SIM
  this_lane = lane;
#endif
  lane < 0 ? cube_core(group, arrays[I].data()...) : vector_core(group, lane, arrays[I].data()...);
}

}  // namespace

void run(std::vector<Bytes>& arrays) {
  for (int group = 0; group < kGroups; ++group) {
    std::vector<std::thread> cores;
    for (int lane : {-1, 0, 1}) {
      cores.emplace_back(
          [&, lane] { run_core(group, lane, arrays, std::make_index_sequence<kArgumentCount>()); });
#ifdef __COSTMODEL
      cores.back().join();  // its flags do not wait, and its trace is not shared safely
      cores.pop_back();
#endif
    }
    for (std::thread& core : cores) core.join();
  }
}
