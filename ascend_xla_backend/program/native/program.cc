#include "program.h"

#include <stdexcept>
#include <unordered_map>

namespace ascend {
namespace {

template <class T>
using Names = std::unordered_map<std::string_view, T>;

const Names<Opcode> kOpcodes(std::begin(kOpcodeNames), std::end(kOpcodeNames));
const Names<Word> kWords(std::begin(kWordNames), std::end(kWordNames));
const Names<DType> kDTypes(std::begin(kDTypeNames), std::end(kDTypeNames));
const Names<Operand::Kind> kKinds = {
    {"scalar", Operand::Kind::kScalar},
    {"target", Operand::Kind::kTarget},
    {"word", Operand::Kind::kWord},
    {"memory", Operand::Kind::kMemory},
};

class Reader {
 public:
  Reader(const int64_t* words, std::string_view strings) : words_(words) {
    for (size_t end; (end = strings.find('\n')) != strings.npos; strings.remove_prefix(end + 1)) {
      strings_.push_back(strings.substr(0, end));
    }
  }

  Program ReadProgram() {
    Program program{String(), String(), int(Next()), int(Next()), int(Next()), {}, {}, {}};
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
    statement.finishes_late = Next();
    statement.is_atomic = Next();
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
    Read(operand.valid_rows);
    Read(operand.valid_columns);
  }

  void Read(AffineExpr& expression) {
    expression.constant = Next();
    expression.terms.resize(Next());
    for (auto& [variable, coefficient] : expression.terms) {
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
  const std::string_view name = IsJump(statement.opcode) ? "a loop" : statement.name;
  return std::runtime_error(where + "in " + std::string(program.name) + " on the " +
                            std::string(program.chip) + ", " + std::string(name) + " " + fault +
                            ".");
}

std::string DescribeOverrun(const Memory& memory, int64_t start, int64_t end) {
  const bool is_saturated = start <= -kFarAddress || start >= kFarAddress;
  const std::string bytes = is_saturated
                                ? "far outside the bytes"
                                : "bytes " + std::to_string(start) + " to " + std::to_string(end);
  return "reaches " + bytes + " of `" + std::string(memory.name) + "`, which has " +
         std::to_string(memory.size) + ". Check the index, and the values that it is computed from";
}

}  // namespace ascend
