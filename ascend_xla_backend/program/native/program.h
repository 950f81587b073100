// A Program, decoded from the words that program/encode.py writes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "opcodes.h"

namespace ascend {

inline constexpr int SizeOf(DType dtype) { return kDTypeBytes[static_cast<int>(dtype)]; }

// Memory is numbered: the on-core buffers, then the workspace, then the call's arrays.
inline constexpr int kWorkspace = kBuffers;
inline constexpr int kGroupVariable = 0, kLaneVariable = 1;

// A byte address beyond every array. A window's size can be added to it without overflow.
inline constexpr int64_t kFarAddress = int64_t{1} << 60;

// An integer: a constant, plus a coefficient times each of some variables.
struct AffineExpr {
  int64_t constant = 0;
  std::vector<std::pair<int, int64_t>> terms;  // variable, coefficient

  // A scalar's value. It wraps, and the scalar unit keeps the low 32 bits.
  int64_t Evaluate(const int64_t* variables) const {
    uint64_t total = constant;
    for (auto [variable, coefficient] : terms) total += uint64_t(variables[variable]) * coefficient;
    return total;
  }

  // An address or a valid extent. It saturates, so that a far one cannot wrap into its array.
  int64_t EvaluateSaturated(const int64_t* variables) const {
    __extension__ using Wide = __int128;
    Wide total = constant;
    for (auto [variable, coefficient] : terms) total += Wide(variables[variable]) * coefficient;
    return std::clamp<Wide>(total, -kFarAddress, kFarAddress);
  }
};

struct Operand {
  enum class Kind { kScalar, kTarget, kWord, kMemory } kind;
  AffineExpr
      value;  // an integer, a float's bits, the number of the variable to set, or a byte address
  Word word;
  int memory;
  DType dtype;
  bool transposed;
  int64_t rows, columns, pitch;
  AffineExpr valid_rows, valid_columns;  // how many lie before the edge of the array
};

struct Statement {
  Opcode opcode;
  Word pipe;
  std::string_view name, source;
  bool finishes_late;  // whether later instructions on its pipe may overtake it
  bool is_atomic;
  std::vector<Operand> operands;
};

struct Memory {
  std::string_view name;
  int64_t size;
};

struct Program {
  std::string_view name, chip;
  int groups, variables, core_flag_depth;
  std::vector<Memory> memories;
  std::vector<Statement> cube, vector;
};

// Decodes a Program. `strings` holds one string to a line, and must outlive the result.
Program Decode(const int64_t* words, std::string_view strings);

// An error that names a statement and its line. `fault` goes on from the statement's name.
std::runtime_error Fault(const Program& program, const Statement& statement,
                         const std::string& fault);
std::string DescribeOverrun(const Memory& memory, int64_t start, int64_t end);
inline constexpr char kDeadlock[] =
    "never finishes: the cores are deadlocked. Each wait needs a set or a signal";

}  // namespace ascend
