// Generated from program/instructions.py by scripts/generate_opcodes.py. Do not edit.
// clang-format off
#pragma once

#include <string_view>
#include <utility>

namespace ascend {

enum class Opcode {
  kJump, kJumpUnless, kLoad, kCopy, kMul, kDiv, kRem, kMin, kMax, kAnd, kOr, kXor, kShl, kShr, kEq,
  kNe, kLt, kLe, kSelect, kFadd, kFsub, kFmul, kFdiv, kFmin, kFmax, kFeq, kFne, kFlt, kFle, kFcopy,
  kFselect, kFloat, kInt, kGetvalue, kSetFlag, kWaitFlag, kPipeBarrier, kSignalCore, kWaitCore,
  kPrint, kTload, kTstore, kTstoreAdd, kTstoreScaled, kTextract, kTmov, kTtrans, kTcvt,
  kTcvtUnsigned, kTcvtUnpack, kTcvtPack, kTgather, kTgatherPattern, kTscatter, kTsort32, kTmrgsort,
  kTmatmul, kTmatmulAcc, kTexp, kTlog, kTsqrt, kTabs, kTadd, kTsub, kTmul, kTdiv, kTmax, kTmin,
  kTand, kTor, kTcmps, kTsel, kTshls, kTshrs, kTshrsLogical, kTexpands, kTrowsum, kTrowmax,
  kTcolsum, kTcolmax,
};

inline constexpr std::pair<std::string_view, Opcode> kOpcodeNames[] = {
  {"jump", Opcode::kJump},
  {"jump_unless", Opcode::kJumpUnless},
  {"load", Opcode::kLoad},
  {"copy", Opcode::kCopy},
  {"mul", Opcode::kMul},
  {"div", Opcode::kDiv},
  {"rem", Opcode::kRem},
  {"min", Opcode::kMin},
  {"max", Opcode::kMax},
  {"and", Opcode::kAnd},
  {"or", Opcode::kOr},
  {"xor", Opcode::kXor},
  {"shl", Opcode::kShl},
  {"shr", Opcode::kShr},
  {"eq", Opcode::kEq},
  {"ne", Opcode::kNe},
  {"lt", Opcode::kLt},
  {"le", Opcode::kLe},
  {"select", Opcode::kSelect},
  {"fadd", Opcode::kFadd},
  {"fsub", Opcode::kFsub},
  {"fmul", Opcode::kFmul},
  {"fdiv", Opcode::kFdiv},
  {"fmin", Opcode::kFmin},
  {"fmax", Opcode::kFmax},
  {"feq", Opcode::kFeq},
  {"fne", Opcode::kFne},
  {"flt", Opcode::kFlt},
  {"fle", Opcode::kFle},
  {"fcopy", Opcode::kFcopy},
  {"fselect", Opcode::kFselect},
  {"float", Opcode::kFloat},
  {"int", Opcode::kInt},
  {"GETVALUE", Opcode::kGetvalue},
  {"set_flag", Opcode::kSetFlag},
  {"wait_flag", Opcode::kWaitFlag},
  {"pipe_barrier", Opcode::kPipeBarrier},
  {"signal_core", Opcode::kSignalCore},
  {"wait_core", Opcode::kWaitCore},
  {"PRINT", Opcode::kPrint},
  {"TLOAD", Opcode::kTload},
  {"TSTORE", Opcode::kTstore},
  {"TSTORE_ADD", Opcode::kTstoreAdd},
  {"TSTORE_SCALED", Opcode::kTstoreScaled},
  {"TEXTRACT", Opcode::kTextract},
  {"TMOV", Opcode::kTmov},
  {"TTRANS", Opcode::kTtrans},
  {"TCVT", Opcode::kTcvt},
  {"TCVT_UNSIGNED", Opcode::kTcvtUnsigned},
  {"TCVT_UNPACK", Opcode::kTcvtUnpack},
  {"TCVT_PACK", Opcode::kTcvtPack},
  {"TGATHER", Opcode::kTgather},
  {"TGATHER_PATTERN", Opcode::kTgatherPattern},
  {"TSCATTER", Opcode::kTscatter},
  {"TSORT32", Opcode::kTsort32},
  {"TMRGSORT", Opcode::kTmrgsort},
  {"TMATMUL", Opcode::kTmatmul},
  {"TMATMUL_ACC", Opcode::kTmatmulAcc},
  {"TEXP", Opcode::kTexp},
  {"TLOG", Opcode::kTlog},
  {"TSQRT", Opcode::kTsqrt},
  {"TABS", Opcode::kTabs},
  {"TADD", Opcode::kTadd},
  {"TSUB", Opcode::kTsub},
  {"TMUL", Opcode::kTmul},
  {"TDIV", Opcode::kTdiv},
  {"TMAX", Opcode::kTmax},
  {"TMIN", Opcode::kTmin},
  {"TAND", Opcode::kTand},
  {"TOR", Opcode::kTor},
  {"TCMPS", Opcode::kTcmps},
  {"TSEL", Opcode::kTsel},
  {"TSHLS", Opcode::kTshls},
  {"TSHRS", Opcode::kTshrs},
  {"TSHRS_LOGICAL", Opcode::kTshrsLogical},
  {"TEXPANDS", Opcode::kTexpands},
  {"TROWSUM", Opcode::kTrowsum},
  {"TROWMAX", Opcode::kTrowmax},
  {"TCOLSUM", Opcode::kTcolsum},
  {"TCOLMAX", Opcode::kTcolmax},
  {"TPREFETCH", Opcode::kTload},
  {"TADDS", Opcode::kTadd},
  {"TMULS", Opcode::kTmul},
  {"TDIVS", Opcode::kTdiv},
  {"TMAXS", Opcode::kTmax},
  {"TMINS", Opcode::kTmin},
  {"TROWEXPANDADD", Opcode::kTadd},
  {"TCOLEXPANDADD", Opcode::kTadd},
  {"TROWEXPANDSUB", Opcode::kTsub},
  {"TCOLEXPANDSUB", Opcode::kTsub},
  {"TROWEXPANDMUL", Opcode::kTmul},
  {"TCOLEXPANDMUL", Opcode::kTmul},
  {"TROWEXPANDDIV", Opcode::kTdiv},
  {"TCOLEXPANDDIV", Opcode::kTdiv},
  {"TROWEXPANDMAX", Opcode::kTmax},
  {"TCOLEXPANDMAX", Opcode::kTmax},
  {"TROWEXPANDMIN", Opcode::kTmin},
  {"TCOLEXPANDMIN", Opcode::kTmin},
  {"TROWEXPAND", Opcode::kTexpands},
  {"TCOLEXPAND", Opcode::kTexpands},
};

inline constexpr bool IsJump(Opcode opcode) {
  return Opcode::kJump <= opcode && opcode <= Opcode::kJumpUnless;
}

inline constexpr bool SetsVariable(Opcode opcode) {
  return Opcode::kLoad <= opcode && opcode <= Opcode::kGetvalue;
}

inline constexpr bool IsSynchronisation(Opcode opcode) {
  return Opcode::kSetFlag <= opcode && opcode <= Opcode::kWaitCore;
}

inline constexpr bool IsTileInstruction(Opcode opcode) {
  return Opcode::kPrint <= opcode && opcode <= Opcode::kTcolmax;
}

enum class Word {
  kS, kMte2, kMte1, kM, kFix, kMte3, kV, kAll, kEq, kNe, kLt, kLe, kGt, kGe, kRint, kTrunc, kFloor,
  kCeil, kP0101, kP1010, kP0001, kP0010, kP0100, kP1000,
};

inline constexpr std::pair<std::string_view, Word> kWordNames[] = {
  {"S", Word::kS},
  {"MTE2", Word::kMte2},
  {"MTE1", Word::kMte1},
  {"M", Word::kM},
  {"FIX", Word::kFix},
  {"MTE3", Word::kMte3},
  {"V", Word::kV},
  {"ALL", Word::kAll},
  {"EQ", Word::kEq},
  {"NE", Word::kNe},
  {"LT", Word::kLt},
  {"LE", Word::kLe},
  {"GT", Word::kGt},
  {"GE", Word::kGe},
  {"RINT", Word::kRint},
  {"TRUNC", Word::kTrunc},
  {"FLOOR", Word::kFloor},
  {"CEIL", Word::kCeil},
  {"P0101", Word::kP0101},
  {"P1010", Word::kP1010},
  {"P0001", Word::kP0001},
  {"P0010", Word::kP0010},
  {"P0100", Word::kP0100},
  {"P1000", Word::kP1000},
};

enum class DType {
  kF32, kF16, kBf16, kI32, kI8, kU8, kI16, kU16, kU32,
};

inline constexpr std::pair<std::string_view, DType> kDTypeNames[] = {
  {"f32", DType::kF32},
  {"f16", DType::kF16},
  {"bf16", DType::kBf16},
  {"i32", DType::kI32},
  {"i8", DType::kI8},
  {"u8", DType::kU8},
  {"i16", DType::kI16},
  {"u16", DType::kU16},
  {"u32", DType::kU32},
};

inline constexpr int kDTypeBytes[] = {4, 2, 2, 4, 1, 1, 2, 2, 4};
inline constexpr int kPipes = 7;  // the first words
inline constexpr int kBuffers = 5;
inline constexpr int kMaxOperands = 5;

}  // namespace ascend
