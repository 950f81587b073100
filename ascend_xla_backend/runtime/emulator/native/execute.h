// What a tile instruction does to memory.
#pragma once

#include <array>
#include <cstddef>
#include <stdexcept>

#include "program.h"

namespace ascend {

// An operand, with the values that its variables had when the instruction was issued.
struct Argument {
  std::byte* data;  // null for a scalar
  DType dtype;
  int64_t rows, columns;
  int64_t row_step, column_step;  // in elements
  int32_t integer;
  float real;
  Word word;

  template <class T>
  T* Row(int64_t row) const {
    return reinterpret_cast<T*>(data) + row * row_step;
  }
};

struct Issued {
  const Statement* statement;
  std::array<Argument, kMaxOperands> arguments;
};

// What an instruction found wrong as it ran. The text goes on from the statement's name.
struct InstructionFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] inline void FailOnType() {
  throw InstructionFault("has operands of types that the emulator does not know it to take");
}

using Executor = void (*)(const Issued&);

// The executor built for the widest vectors that this processor has, up to `max_bits`.
Executor ChooseExecutor(int max_bits);

}  // namespace ascend
