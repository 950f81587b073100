// The vector core's instructions. Each rounds its result to its tile's type.
// The hottest take their operands by value, so that a store does not force them to be read again.
#pragma once

#include <algorithm>
#include <string>
#include <type_traits>

#include "execute.h"
#include "numbers.h"

namespace ascend {

// The type that arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<std::is_integral_v<T>, int32_t, float>;

template <class F>
void WithArithmeticType(DType dtype, F f) {
  if (dtype == DType::kF32) return f(float{});
  if (dtype == DType::kF16) return f(Half{});
  if (dtype == DType::kI32) return f(int32_t{});
  FailOnType();
}

template <class F>
void WithBitsType(DType dtype, F f) {
  if (SizeOf(dtype) == 4) return f(uint32_t{});
  if (SizeOf(dtype) == 2) return f(uint16_t{});
  if (SizeOf(dtype) == 1) return f(uint8_t{});
  FailOnType();
}

// One row's worth of a source that may be a scalar, a row, a column or a whole tile.
template <class T>
struct Line {
  const T* elements;  // null if they all equal `value`
  T value;

  Line(const Argument& source, int64_t row) : elements(nullptr) {
    if (!source.data) {
      value = std::is_integral_v<T> ? T(source.integer) : T(source.real);
      return;
    }
    const T* start = source.Row<T>(source.rows == 1 ? 0 : row);
    value = *start;
    if (source.columns > 1) elements = start;
  }
};

template <class To, class From, class F>
void Map(const Argument d, const Argument a, F f) {
  const int64_t columns = d.columns;
  for (int64_t row = 0; row < d.rows; ++row) {
    To* out = d.Row<To>(row);
    const From* x = a.Row<From>(row);
#pragma omp simd
    for (int64_t i = 0; i < columns; ++i) out[i] = To(f(Wide<From>(x[i])));
  }
}

template <class F>
void Unary(const Argument& d, const Argument& a, F f) {
  if (d.dtype == DType::kF32) return Map<float, float>(d, a, f);
  if (d.dtype == DType::kF16) return Map<Half, Half>(d, a, f);
  FailOnType();
}

template <class T, class F>
void Combine(const Argument d, const Argument a, const Argument b, F f) {
  using W = Wide<T>;
  const int64_t columns = d.columns;
  for (int64_t row = 0; row < d.rows; ++row) {
    T* out = d.Row<T>(row);
    const Line<T> left(a, row), right(b, row);
    const T *x = left.elements, *y = right.elements;
    const W x0 = left.value, y0 = right.value;
    if (x && y) {
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i) out[i] = T(f(W(x[i]), W(y[i])));
    } else if (x) {
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i) out[i] = T(f(W(x[i]), y0));
    } else {
      for (int64_t i = 0; i < columns; ++i) out[i] = T(f(x0, y ? W(y[i]) : y0));
    }
  }
}

template <class F>
void Binary(const Argument& d, const Argument& a, const Argument& b, F f) {
  WithArithmeticType(d.dtype, [&](auto type) { Combine<decltype(type)>(d, a, b, f); });
}

template <class F>
void Bitwise(const Argument& d, const Argument& a, const Argument& b, F f) {
  if (d.dtype != DType::kI32) FailOnType();
  Combine<int32_t>(d, a, b, f);
}

template <class F>
void Shift(const Argument& d, const Argument& a, int32_t count, F f) {
  if (d.dtype != DType::kI32) FailOnType();
  if (count < 0 || count > 31) {
    throw InstructionFault("shifts by " + std::to_string(count) + " bits, outside 0 to 31");
  }
  Map<int32_t, int32_t>(d, a, [=](int32_t x) { return f(x, count); });
}

inline void Expand(const Argument& d, const Argument& a) {
  auto expand = [&](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < d.rows; ++row) {
      const Line<T> line(a, row);
      line.elements ? std::copy_n(line.elements, d.columns, d.Row<T>(row))
                    : std::fill_n(d.Row<T>(row), d.columns, T(line.value));
    }
  };
  if (a.data) return WithBitsType(d.dtype, expand);
  if (d.dtype == DType::kI16) return expand(int16_t{});
  WithArithmeticType(d.dtype, expand);
}

// Sums are pairwise, as the hardware's are within a repeat. `tmp` holds the partial results.
template <class F>
void ReduceRows(const Argument& d, const Argument& a, const Argument& tmp, F f) {
  WithArithmeticType(d.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < a.rows; ++row) {
      const T* x = a.Row<T>(row);
      T* partial = tmp.Row<T>(row);
      for (int64_t count = a.columns; count > 1; count -= count / 2, x = partial) {
        const int64_t pairs = count / 2, kept = count - pairs;
        partial[kept - 1] = x[kept - 1];
#pragma omp simd
        for (int64_t i = 0; i < pairs; ++i) partial[i] = T(f(Wide<T>(x[i]), Wide<T>(x[kept + i])));
      }
      *d.Row<T>(row) = *x;
    }
  });
}

template <class F>
void ReduceColumns(const Argument& d, Argument a, F f) {
  const int64_t rows = a.rows, step = a.row_step * SizeOf(a.dtype);
  a.rows = 1;
  std::memmove(d.data, a.data, a.columns * SizeOf(a.dtype));
  for (int64_t row = 1; row < rows; ++row) {
    a.data += step;
    Binary(d, d, a, f);
  }
}

// A mask's rows are whole 32-byte blocks, so it can be read and written a word at a time.
inline constexpr int32_t kMaskWord = 32;

template <class F>
void Compare(const Argument& mask, const Argument& a, const Argument& b, F f) {
  WithArithmeticType(a.dtype, [&](auto type) {
    using T = decltype(type);
    const Wide<T> y = Line<T>(b, 0).value;
    for (int64_t row = 0; row < a.rows; ++row) {
      for (int64_t start = 0; start < a.columns; start += kMaskWord) {
        const int32_t count = std::min<int64_t>(kMaskWord, a.columns - start);
        const T* x = a.Row<T>(row) + start;
        uint32_t word = 0;
        for (int32_t i = 0; i < count; ++i) word |= uint32_t(f(Wide<T>(x[i]), y)) << i;
        std::memcpy(mask.Row<uint8_t>(row) + start / 8, &word, sizeof word);
      }
    }
  });
}

inline void Select(const Argument d, const Argument mask, const Argument a, const Argument b) {
  WithBitsType(d.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < d.rows; ++row) {
      for (int64_t start = 0; start < d.columns; start += kMaskWord) {
        const int32_t count = std::min<int64_t>(kMaskWord, d.columns - start);
        uint32_t word;
        std::memcpy(&word, mask.Row<uint8_t>(row) + start / 8, sizeof word);
        T* out = d.Row<T>(row) + start;
        const T *x = a.Row<T>(row) + start, *y = b.Row<T>(row) + start;
        auto choose = [&](int32_t length) {
#pragma omp simd
          for (int32_t i = 0; i < length; ++i) {
            const T chosen = x[i], other = y[i];
            out[i] = word >> i & 1 ? chosen : other;
          }
        };
        count == kMaskWord ? choose(kMaskWord) : choose(count);
      }
    }
  });
}

// Copies as much as both sides have. The source may be transposed.
inline void Transfer(const Argument d, const Argument a) {
  const int64_t rows = std::min(d.rows, a.rows), columns = std::min(d.columns, a.columns);
  if (rows == 0 || columns == 0) return;
  WithBitsType(d.dtype, [&](auto type) {
    using T = decltype(type);
    if (a.column_step == 1 && a.row_step == columns && d.row_step == columns) {
      std::memmove(d.data, a.data, rows * columns * sizeof(T));
    } else if (a.column_step == 1) {
      for (int64_t row = 0; row < rows; ++row) std::copy_n(a.Row<T>(row), columns, d.Row<T>(row));
    } else {
      constexpr int64_t kBand = 16;  // columns at a time, so that their cache lines are used up
      const int64_t step = a.column_step;
      for (int64_t start = 0; start < columns; start += kBand) {
        const int64_t count = std::min(kBand, columns - start);
        for (int64_t row = 0; row < rows; ++row) {
          T* out = d.Row<T>(row) + start;
          const T* in = a.Row<T>(row) + start * step;
          auto copy = [&](int64_t length) {
#pragma omp simd
            for (int64_t i = 0; i < length; ++i) out[i] = in[i * step];
          };
          count == kBand ? copy(kBand) : copy(count);
        }
      }
    }
  });
}

}  // namespace ascend
