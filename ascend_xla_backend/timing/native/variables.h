// A scalar unit's variables. With no tensor data, one that is computed from a tile is not known.
// Nor is one that nothing has set.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "program.h"
#include "scalar_unit.h"

namespace ascend::timing {

using Value = std::optional<int64_t>;

class Variables {
 public:
  explicit Variables(int count) : values_(count), unknown_(count, true) {}

  void Set(int variable, Value value) {
    values_[variable] = value.value_or(0);
    unknown_[variable] = !value;
  }

  Value Evaluate(const AffineExpr& expression) const {
    return IsKnown(expression) ? Value(expression.Evaluate(values_.data())) : std::nullopt;
  }

  // For an address or a valid extent, which must not wrap.
  Value EvaluateSaturated(const AffineExpr& expression) const {
    return IsKnown(expression) ? Value(expression.EvaluateSaturated(values_.data())) : std::nullopt;
  }

  // The result of a statement that reads no memory.
  Value Compute(const Statement& statement) const {
    Value x[3] = {0, 0, 0};
    for (size_t i = 1; i < statement.operands.size(); ++i) {
      x[i - 1] = Evaluate(statement.operands[i].value);
    }
    const Opcode opcode = statement.opcode;
    if (x[0] && x[1] && x[2]) return ComputeScalar(opcode, *x[0], *x[1], *x[2]);
    if ((opcode == Opcode::kSelect || opcode == Opcode::kFselect) && x[0]) return x[*x[0] ? 1 : 2];
    if ((opcode == Opcode::kAnd || opcode == Opcode::kMul) && (x[0] == 0 || x[1] == 0)) return 0;
    return std::nullopt;
  }

 private:
  bool IsKnown(const AffineExpr& expression) const {
    return std::none_of(expression.terms.begin(), expression.terms.end(),
                        [&](auto term) { return unknown_[term.first]; });
  }

  std::vector<int64_t> values_;
  std::vector<char> unknown_;
};

}  // namespace ascend::timing
