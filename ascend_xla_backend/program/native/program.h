// A Program, decoded from the words that program/encode.py writes.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ascend {

// clang-format off
enum class Opcode {
  // The scalar unit.
  kJump, kJumpUnless, kLoad, kCopy, kMul, kDiv, kRem, kMin, kMax, kAnd, kOr, kXor, kShl, kShr,
  kEq, kNe, kLt, kLe, kSelect, kFCopy, kFAdd, kFSub, kFMul, kFDiv, kFMin, kFMax, kFSelect,
  kFloat, kFEq, kFNe, kFLt, kFLe, kInt, kGetValue,
  // Synchronisation.
  kSetFlag, kWaitFlag, kPipeBarrier, kSignalCore, kWaitCore,
  // Tiles.
  kTLoad, kTStore, kTExtract, kTMov, kTTrans, kTMatmul, kTMatmulAcc,
  kTAdd, kTSub, kTMul, kTDiv, kTMax, kTMin, kTExp, kTLog, kTSqrt, kTAbs, kTCvt,
  kTExpand, kTRowSum, kTRowMax, kTColSum, kTColMax, kTCmp, kTSel,
};
enum class Word {
  kS, kMte2, kMte1, kM, kFix, kMte3, kV, kAll,
  kEq, kNe, kLt, kLe, kGt, kGe, kRint, kTrunc, kFloor, kCeil,
};
// clang-format on
inline constexpr int kPipes = static_cast<int>(Word::kAll);

enum class DType { kF32, kF16, kBF16, kI32, kI8, kU8 };
inline constexpr int SizeOf(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kI32 ? 4
         : dtype == DType::kI8 || dtype == DType::kU8 ? 1
                                                      : 2;
}

// Memory is numbered: the on-core buffers, then the workspace, then the call's arrays.
inline constexpr int kBuffers = 5;
inline constexpr int kWorkspace = kBuffers;
inline constexpr int kGroupVariable = 0, kLaneVariable = 1;
inline constexpr int kMaxOperands = 5;

struct Sum {
  int64_t constant = 0;
  std::vector<std::pair<int, int64_t>> terms;  // variable, coefficient

  int64_t Evaluate(const int64_t* variables) const {
    uint64_t total = constant;
    for (auto [variable, coefficient] : terms) total += uint64_t(variables[variable]) * coefficient;
    return total;
  }
};

struct Operand {
  enum class Kind { kScalar, kTarget, kWord, kMemory } kind;
  Sum value;  // an integer, a float's bits, the number of the variable to set, or a byte address
  Word word;
  int memory;
  DType dtype;
  bool transposed;
  int64_t rows, columns, pitch;
  Sum row_room, column_room;
};

struct Statement {
  Opcode opcode;
  Word pipe;
  std::string_view name, source;
  std::vector<Operand> operands;
};

struct Memory {
  std::string_view name;
  int64_t size;
};

struct Program {
  std::string_view name;
  int groups, variables, core_flag_depth;
  std::vector<Memory> memories;
  std::vector<Statement> cube, vector;
};

// `strings` holds one string to a line, and must outlive the result.
Program Decode(const int64_t* words, std::string_view strings);

// An error that names a statement and its line. `fault` goes on from the statement's name.
std::runtime_error Fault(const Program& program, const Statement& statement,
                         const std::string& fault);
std::string DescribeOverrun(const Memory& memory, int64_t start, int64_t end);
inline constexpr char kDeadlock[] =
    "never finishes: the cores are deadlocked. Each wait needs a set or a signal";

}  // namespace ascend
