#include "program.h"

#include <stdexcept>
#include <unordered_map>

namespace ascend {
namespace {

template <class T>
using Names = std::unordered_map<std::string_view, T>;
using O = Opcode;

// Instructions that differ only in how an operand is broadcast share an opcode.
// clang-format off
const Names<Opcode> kOpcodes = {
    {"jump", O::kJump}, {"jump_unless", O::kJumpUnless}, {"load", O::kLoad}, {"copy", O::kCopy},
    {"mul", O::kMul}, {"div", O::kDiv}, {"rem", O::kRem}, {"min", O::kMin}, {"max", O::kMax},
    {"and", O::kAnd}, {"or", O::kOr}, {"xor", O::kXor}, {"shl", O::kShl}, {"shr", O::kShr},
    {"eq", O::kEq}, {"ne", O::kNe}, {"lt", O::kLt}, {"le", O::kLe}, {"select", O::kSelect},
    {"fcopy", O::kFCopy}, {"fadd", O::kFAdd}, {"fsub", O::kFSub}, {"fmul", O::kFMul},
    {"fdiv", O::kFDiv}, {"fmin", O::kFMin}, {"fmax", O::kFMax}, {"fselect", O::kFSelect},
    {"float", O::kFloat}, {"feq", O::kFEq}, {"fne", O::kFNe}, {"flt", O::kFLt}, {"fle", O::kFLe},
    {"int", O::kInt}, {"GETVALUE", O::kGetValue},
    {"set_flag", O::kSetFlag}, {"wait_flag", O::kWaitFlag}, {"pipe_barrier", O::kPipeBarrier},
    {"signal_core", O::kSignalCore}, {"wait_core", O::kWaitCore},
    {"TLOAD", O::kTLoad}, {"TSTORE", O::kTStore}, {"TEXTRACT", O::kTExtract}, {"TMOV", O::kTMov},
    {"TTRANS", O::kTTrans}, {"TMATMUL", O::kTMatmul}, {"TMATMUL_ACC", O::kTMatmulAcc},
    {"TADD", O::kTAdd}, {"TADDS", O::kTAdd}, {"TROWEXPANDADD", O::kTAdd}, {"TCOLEXPANDADD", O::kTAdd},
    {"TSUB", O::kTSub}, {"TROWEXPANDSUB", O::kTSub}, {"TCOLEXPANDSUB", O::kTSub},
    {"TMUL", O::kTMul}, {"TMULS", O::kTMul}, {"TROWEXPANDMUL", O::kTMul}, {"TCOLEXPANDMUL", O::kTMul},
    {"TDIV", O::kTDiv}, {"TDIVS", O::kTDiv}, {"TROWEXPANDDIV", O::kTDiv}, {"TCOLEXPANDDIV", O::kTDiv},
    {"TMAX", O::kTMax}, {"TMAXS", O::kTMax}, {"TMIN", O::kTMin}, {"TMINS", O::kTMin},
    {"TEXP", O::kTExp}, {"TLOG", O::kTLog}, {"TSQRT", O::kTSqrt}, {"TABS", O::kTAbs},
    {"TCVT", O::kTCvt}, {"TEXPANDS", O::kTExpand}, {"TROWEXPAND", O::kTExpand},
    {"TCOLEXPAND", O::kTExpand}, {"TROWSUM", O::kTRowSum}, {"TROWMAX", O::kTRowMax},
    {"TCOLSUM", O::kTColSum}, {"TCOLMAX", O::kTColMax}, {"TCMPS", O::kTCmp},
    {"TSEL", O::kTSel},
};
const Names<Word> kWords = {
    {"S", Word::kS}, {"MTE2", Word::kMte2}, {"MTE1", Word::kMte1}, {"M", Word::kM},
    {"FIX", Word::kFix}, {"MTE3", Word::kMte3}, {"V", Word::kV}, {"ALL", Word::kAll},
    {"EQ", Word::kEq}, {"NE", Word::kNe}, {"LT", Word::kLt}, {"LE", Word::kLe},
    {"GT", Word::kGt}, {"GE", Word::kGe},
    {"RINT", Word::kRint}, {"TRUNC", Word::kTrunc}, {"FLOOR", Word::kFloor}, {"CEIL", Word::kCeil},
};
const Names<DType> kDTypes = {
    {"f32", DType::kF32}, {"f16", DType::kF16}, {"bf16", DType::kBF16},
    {"i32", DType::kI32}, {"i8", DType::kI8}, {"u8", DType::kU8},
};
const Names<Operand::Kind> kKinds = {
    {"scalar", Operand::Kind::kScalar}, {"target", Operand::Kind::kTarget},
    {"word", Operand::Kind::kWord}, {"memory", Operand::Kind::kMemory},
};
// clang-format on

class Reader {
 public:
  Reader(const int64_t* words, std::string_view strings) : words_(words) {
    for (size_t end; (end = strings.find('\n')) != strings.npos; strings.remove_prefix(end + 1)) {
      strings_.push_back(strings.substr(0, end));
    }
  }

  Program ReadProgram() {
    Program program{String(), int(Next()), int(Next()), int(Next()), {}, {}, {}};
    for (int64_t count = Next(); count--;) program.memories.push_back({String(), Next()});
    for (auto* stream : {&program.cube, &program.vector}) {
      stream->resize(Next());
      for (Statement& statement : *stream) Read(statement);
    }
    return program;
  }

 private:
  int64_t Next() { return *words_++; }
  std::string_view String() { return strings_.at(Next()); }

  template <class T>
  static T Find(const Names<T>& names, std::string_view name) {
    auto found = names.find(name);
    if (found == names.end()) throw std::runtime_error("The decoder lacks " + std::string(name));
    return found->second;
  }

  void Read(Statement& statement) {
    statement.name = String();
    statement.opcode = Find(kOpcodes, statement.name);
    statement.pipe = Find(kWords, String());
    statement.source = String();
    statement.operands.resize(Next());
    for (Operand& operand : statement.operands) Read(operand);
  }

  void Read(Operand& operand) {
    operand.kind = Find(kKinds, String());
    if (operand.kind == Operand::Kind::kWord) {
      operand.word = Find(kWords, String());
      return;
    }
    Read(operand.value);
    if (operand.kind != Operand::Kind::kMemory) return;
    operand.memory = Next();
    operand.dtype = Find(kDTypes, String());
    operand.transposed = Next();
    for (int64_t* size : {&operand.rows, &operand.columns, &operand.pitch}) *size = Next();
    Read(operand.row_room);
    Read(operand.column_room);
  }

  void Read(Sum& sum) {
    sum.constant = Next();
    sum.terms.resize(Next());
    for (auto& [variable, coefficient] : sum.terms) {
      variable = Next();
      coefficient = Next();
    }
  }

  const int64_t* words_;
  std::vector<std::string_view> strings_;
};

}  // namespace

Program Decode(const int64_t* words, std::string_view strings) {
  return Reader(words, strings).ReadProgram();
}

std::runtime_error Fault(const Program& program, const Statement& statement,
                         const std::string& fault) {
  const std::string where = statement.source.empty() ? "" : std::string(statement.source) + ": ";
  const std::string_view name = statement.opcode <= Opcode::kJumpUnless ? "a loop" : statement.name;
  return std::runtime_error(where + "in " + std::string(program.name) + ", " + std::string(name) +
                            " " + fault + ".");
}

std::string DescribeOverrun(const Memory& memory, int64_t start, int64_t end) {
  return "reaches bytes " + std::to_string(start) + " to " + std::to_string(end) + " of `" +
         std::string(memory.name) + "`, which has " + std::to_string(memory.size) +
         ". Check the index, and the values that it is computed from";
}

}  // namespace ascend
