// Huawei's CPU simulator, with cross-core flags, and corrected where it is not like the device.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <condition_variable>
#include <limits>
#include <mutex>
#include <numeric>
#include <pto/pto-inst.hpp>
#include <vector>

constexpr event_t EVENT_ID1 = 1, EVENT_ID2 = 2, EVENT_ID3 = 3, EVENT_ID4 = 4, EVENT_ID5 = 5,
                  EVENT_ID6 = 6, EVENT_ID7 = 7;

// The cross-core flags of the one group that is running.
inline std::mutex group_mutex;
inline std::condition_variable changed;
inline int signals[2][2][16];       // to the cube or not, vector core, id
inline thread_local int this_lane;  // negative on the cube core

inline void ffts_cross_core_sync(pipe_t, int message) {
  const std::lock_guard lock(group_mutex);
  for (int lane : {0, 1})
    signals[this_lane >= 0][lane][message >> 8] += this_lane < 0 || lane == this_lane;
  changed.notify_all();
}

inline void wait_flag_dev(int id) {
  std::unique_lock lock(group_mutex);
  for (int lane : {0, 1}) {
    if (this_lane >= 0 && lane != this_lane) continue;
    int& count = signals[this_lane < 0][lane][id];
    changed.wait(lock, [&] { return count > 0; });
    --count;
  }
}

template <class Tile>
auto& at(Tile& tile, int row, int column) {
  return tile.data()[pto::GetTileElementOffset<Tile>(row, column)];
}

template <class Tile, class F>
void for_each_valid(Tile& tile, F f) {
  const int rows = tile.GetValidRow();
  const int columns = tile.GetValidCol();
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) f(row, column);
  }
}

// A tile with storage of its own, outside the core's buffers.
template <class Tile>
struct Spare {
  std::vector<typename Tile::DType> values = decltype(values)(Tile::Numel);
  Tile tile;

  Spare() { tile.data() = values.data(); }
};

template <class T>
T saturated(double x, T low = std::numeric_limits<T>::min(),
            T high = std::numeric_limits<T>::max()) {
  return std::isnan(x) ? 0 : T(std::clamp<double>(x, low, high));
}

// The device writes only a tile's valid part. This simulator clears the rest, which may be in use.
template <class Tile, class Window>
void load_valid(Tile& tile, Window& window) {
  if constexpr (Tile::Loc == pto::TileType::Vec) {
    const std::vector<typename Tile::DType> before(tile.data(), tile.data() + Tile::Numel);
    pto::TLOAD(tile, window);
    const int rows = tile.GetValidRow();
    const int columns = tile.GetValidCol();
    for (int i = 0; i < Tile::Numel; ++i) {
      if (i / Tile::Cols >= rows || i % Tile::Cols >= columns) tile.data()[i] = before[i];
    }
  } else {
    pto::TLOAD(tile, window);
  }
}
#define TLOAD load_valid

// The simulator has no L2, and its prefetch reads a whole tile even from a smaller window.
#define TPREFETCH(tile, window)

// The simulator's store only copies. So it goes to a buffer, and `f` takes each value from there.
template <class Window, class Tile, class F>
void store_through(Window& window, Tile& tile, F f) {
  using T = typename Tile::DType;
  using Size = pto::Shape<1, 1, 1, -1, -1>;
  std::vector<T> values(Tile::Numel);
  pto::GlobalTensor<T, Size, pto::Stride<1, 1, 1, Tile::Cols, 1>> buffer(
      values.data(), Size(tile.GetValidRow(), tile.GetValidCol()));
  pto::TSTORE(buffer, tile);
  const std::lock_guard lock(group_mutex);
  for_each_valid(tile, [&](int64_t row, int column) {
    f(window.data()[row * window.GetStride(3) + column], values[row * Tile::Cols + column]);
  });
}

// The device can narrow an accumulator as it stores it, or add to what is there.
template <class Tile, class Window, pto::AtomicType kAtomic = pto::AtomicType::AtomicNone>
void store_and_convert(Window& window, Tile& tile) {
  using T = typename Window::DType;
  store_through(window, tile, [](T& stored, auto x) {
    stored = kAtomic == pto::AtomicType::AtomicAdd ? T(stored + x) : T(x);
  });
}

// The Fixpipe's word has the top 19 bits of a float32 scale, and bit 46 for a signed byte.
template <class Tile, class Window>
void store_and_convert(Window& window, Tile& tile, uint64_t word) {
  using T = typename Window::DType;
  const float scale = std::bit_cast<float>(uint32_t(word & 0xffffe000));
  store_through(window, tile, [&](T& stored, float x) {
    if constexpr (sizeof(T) == 1) {
      const double rounded = std::rint(x * scale);
      stored = word >> 46 & 1 ? saturated<int8_t>(rounded) : saturated<uint8_t>(rounded);
    } else {
      stored = T(x * scale);
    }
  });
}
#define TSTORE store_and_convert

// The simulator has no int4, does not round float32 to whole numbers, and saturates wrongly for
// NaN, the infinities and 2^31.
template <class Result, class Source>
void convert(Result& result, Source& source, pto::RoundMode mode,
             pto::SaturationMode saturation = pto::SaturationMode::OFF) {
  using To = typename Result::DType;
  using From = typename Source::DType;
  auto rounded = [&](double x) { return pto::applyRoundingToIntegral(x, mode); };
  if constexpr (std::is_same_v<From, pto::int4b_t>) {
    for_each_valid(result, [&](int row, int column) {
      const pto::int4b_t nibble(at(source, row, column / 2).storage >> column % 2 * 4);
      at(result, row, column) = To(int8_t(nibble));
    });
  } else if constexpr (std::is_same_v<To, pto::int4b_t>) {
    for_each_valid(result, [&](int row, int column) {
      const int nibble = saturated<int8_t>(rounded(at(source, row, column)), -8, 7) & 15;
      uint8_t& byte = at(result, row, column / 2).storage;
      byte = column % 2 ? byte | nibble << 4 : nibble;
    });
  } else if constexpr (std::is_same_v<To, float> && std::is_same_v<From, float>) {
    for_each_valid(result, [&](int i, int j) { at(result, i, j) = rounded(at(source, i, j)); });
  } else {
    pto::TCVT(result, source, mode, saturation);
    if constexpr (std::is_integral_v<To>) {
      if (saturation == pto::SaturationMode::OFF) return;
      for_each_valid(result, [&](int row, int column) {
        const double x = at(source, row, column);
        if (!(std::abs(x) < 0x1p31)) at(result, row, column) = saturated<To>(x);
      });
    }
  }
}
#define TCVT convert

// The simulator calls floats within 1e-9 equal, and an infinity unequal to itself.
template <class Mask, class Tile, class T>
void compare_exactly(Mask& mask, Tile& tile, T scalar, pto::CmpMode mode) {
  if (mode != pto::CmpMode::EQ && mode != pto::CmpMode::NE) {
    pto::TCMPS(mask, tile, scalar, mode);
    return;
  }
  Spare<Tile> equal;
  for_each_valid(tile, [&](int i, int j) { at(equal.tile, i, j) = T(at(tile, i, j) == scalar); });
  pto::TCMPS(mask, equal.tile, T(1), mode);
}
#define TCMPS compare_exactly

// The simulator breaks ties by position and not by place, and writes a position as a float's value
// and not as its bits. So it sorts with the places, which are then looked up.
template <class Pairs, class Keys, class Positions>
void sort_with_bits(Pairs& pairs, Keys& keys, Positions& positions) {
  Spare<Positions> places;
  std::iota(places.values.begin(), places.values.end(), 0);
  pto::TSORT32(pairs, keys, places.tile);
  for_each_valid(keys, [&](int row, int column) {
    float& second = at(pairs, row, 2 * column + 1);
    second = std::bit_cast<float>(at(positions, row, int(second)));
  });
}
#define TSORT32 sort_with_bits

// The device zeroes the result, and takes a position for an element. The simulator takes it for a
// row, and zeroes nothing.
template <class Result, class Values, class Positions>
void scatter_elements(Result& result, Values& values, Positions& positions) {
  std::fill_n(result.data(), Result::Numel, 0);
  for_each_valid(values,
                 [&](int i, int j) { result.data()[at(positions, i, j)] = at(values, i, j); });
}
#define TSCATTER scatter_elements

// The simulator broadcasts a row or a column only for floats. These overloads are for integers.
template <class Tile>
concept OfIntegers = std::is_integral_v<typename Tile::DType>;

#define FOR_INTEGERS(NAME, EXPRESSION)                                \
  template <OfIntegers Result, class Source, class Line>              \
  void TROWEXPAND##NAME(Result& result, Source& source, Line& line) { \
    for_each_valid(result, [&](int i, int j) {                        \
      const int32_t x = at(source, i, j), y = at(line, i, 0);         \
      at(result, i, j) = EXPRESSION;                                  \
    });                                                               \
  }                                                                   \
  template <OfIntegers Result, class Source, class Line>              \
  void TCOLEXPAND##NAME(Result& result, Source& source, Line& line) { \
    for_each_valid(result, [&](int i, int j) {                        \
      const int32_t x = at(source, i, j), y = at(line, 0, j);         \
      at(result, i, j) = EXPRESSION;                                  \
    });                                                               \
  }
FOR_INTEGERS(ADD, x + y)
FOR_INTEGERS(SUB, x - y)
FOR_INTEGERS(MUL, (x * y))
FOR_INTEGERS(MAX, std::max(x, y))
FOR_INTEGERS(MIN, std::min(x, y))
