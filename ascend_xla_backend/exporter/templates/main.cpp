// Runs the kernel on the test vectors, and compares its results with the emulator's.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>

#include "arguments.h"
#include "host.h"

namespace {

Bytes read_file(const std::string& path, size_t size) {
  std::ifstream file(path, std::ios::binary);
  Bytes bytes{std::istreambuf_iterator<char>(file), {}};
  if (!file || bytes.size() != size) throw std::runtime_error("cannot read all of " + path);
  return bytes;
}

template <class T>
T element(const Bytes& bytes, size_t index) {
  T value;
  std::memcpy(&value, &bytes[index * sizeof value], sizeof value);
  return value;
}

double small_float(int bits, int mantissa_bits) {
  const int top = (1 << (15 - mantissa_bits)) - 1, exponent = bits >> mantissa_bits & top;
  const double fraction = std::ldexp(bits & ((1 << mantissa_bits) - 1), -mantissa_bits);
  const double size = exponent == top
                          ? (fraction ? NAN : INFINITY)
                          : std::ldexp((exponent > 0) + fraction, std::max(exponent, 1) - top / 2);
  return bits >> 15 ? -size : size;
}

double value_at(const Bytes& bytes, const std::string& dtype, size_t index) {
  if (dtype == "f32") return element<float>(bytes, index);
  if (dtype == "i32") return element<int32_t>(bytes, index);
  if (dtype == "i16") return element<int16_t>(bytes, index);
  if (dtype == "i8") return element<int8_t>(bytes, index);
  if (dtype == "u32") return element<uint32_t>(bytes, index);
  if (dtype == "u16") return element<uint16_t>(bytes, index);
  if (dtype == "u8") return element<uint8_t>(bytes, index);
  return small_float(element<uint16_t>(bytes, index), dtype == "f16" ? 10 : 7);
}

// The share of integers that differ. Rounding can move one by 1, and no further.
double integer_error(const Argument& argument, const Bytes& actual, const Bytes& expected) {
  double count = 0;
  for (size_t i = 0; i < argument.elements; ++i) {
    const double wanted = value_at(expected, argument.dtype, i);
    const double difference = std::abs(value_at(actual, argument.dtype, i) - wanted);
    if (difference > 1) return INFINITY;
    count += difference;
  }
  return count ? count / argument.elements : 0;
}

// The largest difference, as a share of the largest value. NaN marks what the kernel leaves unset.
double float_error(const Argument& argument, const Bytes& actual, const Bytes& expected) {
  double error = 0, scale = 1e-30;
  for (size_t i = 0; i < argument.elements; ++i) {
    const double wanted = value_at(expected, argument.dtype, i);
    const double found = value_at(actual, argument.dtype, i);
    if (std::isfinite(wanted)) scale = std::max(scale, std::abs(wanted));
    if (std::isnan(wanted) || found == wanted) continue;
    error = std::isfinite(found) ? std::max(error, std::abs(found - wanted)) : INFINITY;
  }
  return error / scale;
}

}  // namespace

int main(int count, char** words) try {
  const std::string folder = count > 1 ? words[1] : "vectors";
  std::vector<Bytes> arrays;
  for (const Argument& argument : kArguments) {
    const std::string path = folder + "/" + argument.name + ".in.bin";
    arrays.push_back(argument.is_read ? read_file(path, argument.bytes)
                                      : Bytes(argument.bytes, 0xff));
  }
  run(arrays);
#ifdef __COSTMODEL
  std::puts("The device headers accepted every instruction. This mode computes no values.");
  return 0;
#endif
  bool passed = true;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const Argument& argument = kArguments[i];
    if (!argument.is_result) continue;
    const Bytes expected = read_file(folder + "/" + argument.name + ".out.bin", argument.bytes);
    const bool is_integer = *argument.dtype == 'i' || *argument.dtype == 'u';
    const double error = (is_integer ? integer_error : float_error)(argument, arrays[i], expected);
    passed &= error <= argument.tolerance;
    std::printf("%s: error %.2e, limit %.0e\n", argument.name, error, argument.tolerance);
  }
  std::puts(passed ? "PASS" : "FAIL");
  return !passed;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
