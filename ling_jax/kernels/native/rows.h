// A ragged batch, as the custom calls of the token mixers receive it.
#pragma once

#include <cstring>

#include "threads.h"

namespace ling {

using Floats2 = ffi::BufferR2<ffi::F32>;
using Floats3 = ffi::BufferR3<ffi::F32>;
using Floats4 = ffi::BufferR4<ffi::F32>;
using Table = ffi::BufferR2<ffi::S32>;

struct Row {
  int32_t start, length, position, slot;
};

// A step's sequences, read from a table with a line for each.
struct Rows {
  std::vector<std::pair<int64_t, Row>> real;  // those that have tokens, with their numbers
  int64_t tokens = 0;
  bool are_inside = true;

  Rows(const Table& table, int64_t capacity) {
    for (int64_t number = 0; number < table.dimensions()[0]; ++number) {
      const Row row = reinterpret_cast<const Row*>(table.typed_data())[number];
      if (row.length <= 0) continue;
      are_inside &= row.start >= 0 && row.start <= capacity - row.length;
      tokens += row.length;
      real.emplace_back(number, row);
    }
  }

  bool FitSlots(int64_t slots) const {
    auto fits = [&](const auto& x) { return 0 <= x.second.slot && x.second.slot < slots; };
    return std::all_of(real.begin(), real.end(), fits);
  }

  template <class Buffer>
  void ClearPadding(const Buffer& out) const {
    if (tokens < out.dimensions()[0]) std::memset(out.typed_data(), 0, out.size_bytes());
  }
};

inline ffi::Error OutOfRange() {
  return ffi::Error::InvalidArgument("a row lies outside its arrays");
}

}  // namespace ling
