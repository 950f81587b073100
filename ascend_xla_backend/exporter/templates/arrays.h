// Reading arrays from files, and comparing them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

using Bytes = std::vector<uint8_t>;

// Ends the process at once, since other ranks may be waiting for this one.
[[noreturn]] inline void fail(const std::string& message) {
  std::fflush(stdout);
  std::fprintf(stderr, "error: %s\n", message.c_str());
  std::_Exit(1);
}

inline Bytes read_file(const std::string& path, uint64_t start, uint64_t size) {
  Bytes bytes(size);
  std::ifstream file(path, std::ios::binary);
  if (!file.seekg(start) || !file.read(reinterpret_cast<char*>(bytes.data()), size)) {
    fail(path + " is missing or too short. Run this in the exported folder, or export again.");
  }
  return bytes;
}

template <class T>
std::vector<T> elements_of(const Bytes& bytes) {
  std::vector<T> elements(bytes.size() / sizeof(T));
  std::copy(bytes.begin(), bytes.end(), reinterpret_cast<uint8_t*>(elements.data()));
  return elements;
}

// Decodes a float of 16 bits.
inline double small_float(int bits, int mantissa_bits) {
  const int top = (1 << (15 - mantissa_bits)) - 1;
  const int exponent = bits >> mantissa_bits & top;
  const double fraction = std::ldexp(bits & ((1 << mantissa_bits) - 1), -mantissa_bits);
  const double size = exponent == top
                          ? (fraction ? NAN : INFINITY)
                          : std::ldexp((exponent > 0) + fraction, std::max(exponent, 1) - top / 2);
  return bits >> 15 ? -size : size;
}

template <class T>
std::vector<double> widened(const Bytes& bytes) {
  const std::vector<T> elements = elements_of<T>(bytes);
  return {elements.begin(), elements.end()};
}

inline std::vector<double> values_of(const Bytes& bytes, const std::string& dtype) {
  if (dtype == "f32") return widened<float>(bytes);
  if (dtype == "i32") return widened<int32_t>(bytes);
  if (dtype == "i16") return widened<int16_t>(bytes);
  if (dtype == "i8") return widened<int8_t>(bytes);
  if (dtype == "u32") return widened<uint32_t>(bytes);
  if (dtype == "u8") return widened<uint8_t>(bytes);
  std::vector<double> values = widened<uint16_t>(bytes);
  if (dtype == "u16") return values;
  for (double& value : values) value = small_float(int(value), dtype == "f16" ? 10 : 7);
  return values;
}

// The share of integers that differ. Rounding can move one by 1, and no further.
inline double integer_error(const std::vector<double>& found, const std::vector<double>& wanted) {
  double count = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const double difference = std::abs(found[i] - wanted[i]);
    if (difference > 1) return INFINITY;
    count += difference;
  }
  return count ? count / wanted.size() : 0;
}

// The largest difference, as a share of the largest value. NaN marks what a kernel leaves unset.
inline double float_error(const std::vector<double>& found, const std::vector<double>& wanted) {
  double error = 0;
  double scale = 1e-30;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (std::isfinite(wanted[i])) scale = std::max(scale, std::abs(wanted[i]));
    if (std::isnan(wanted[i]) || found[i] == wanted[i]) continue;
    error = std::isfinite(found[i]) ? std::max(error, std::abs(found[i] - wanted[i])) : INFINITY;
  }
  return error / scale;
}

inline double error_between(const Bytes& found, const Bytes& wanted, const std::string& dtype) {
  const bool is_integer = dtype[0] == 'i' || dtype[0] == 'u';
  return (is_integer ? integer_error : float_error)(values_of(found, dtype),
                                                    values_of(wanted, dtype));
}
