#include "core.h"

#include <algorithm>

#include "scalar_unit.h"

namespace ascend {
namespace {

constexpr size_t kQueueDepth = 256;
constexpr size_t kReorderDepth = 16;  // how far down its queue a shuffled pipe looks
constexpr size_t kStatementsAhead = 4;

// The tiles sweep the host's caches, so a loop's statements have left them by its next iteration.
void Prefetch(const Statement& statement) {
  for (const Operand& operand : statement.operands) __builtin_prefetch(&operand);
}

int32_t RunScalar(const Issued& issued) {
  const auto& [_, a, b, c, unused] = issued.arguments;
  const Opcode opcode = issued.statement->opcode;
  if (opcode != Opcode::kLoad && opcode != Opcode::kGetvalue) {
    return ComputeScalar(opcode, a.integer, b.integer, c.integer);
  }
  return a.data ? LoadScalar(a.dtype, a.data) : 0;  // zero past the array's edge
}

void FillWithNaN(const Argument& tile) {
  const int size = SizeOf(tile.dtype);
  for (int64_t row = 0; row < tile.rows; ++row) {
    std::memset(tile.data + row * tile.row_step * size, 0xff, tile.columns * size);
  }
}

}  // namespace

Core::Core(const Launch& launch, int group, int lane, std::vector<std::byte*> memories,
           CoreFlags& flags, std::mt19937_64& random)
    : launch_(launch),
      stream_(lane == kCube ? launch.program.cube : launch.program.vector),
      lane_(lane),
      memories_(std::move(memories)),
      core_flags_(flags),
      random_(random),
      variables_(launch.program.variables) {
  variables_[kGroupVariable] = group;
  variables_[kLaneVariable] = lane;
}

bool Core::Issue() {
  if (next_ == stream_.size()) return false;
  const Statement& statement = stream_[next_];
  if (next_ + kStatementsAhead < stream_.size()) Prefetch(stream_[next_ + kStatementsAhead]);
  Issued issued;
  issued.statement = &statement;
  for (size_t i = 0; i < kMaxOperands; ++i) {
    issued.arguments[i] = {};
    if (i < statement.operands.size()) Resolve(statement, i, issued.arguments[i]);
  }
  if (IsJump(statement.opcode)) {
    const size_t target = issued.arguments[1].integer ? next_ + 1 : issued.arguments[0].integer;
    if (target <= next_ && launch_.interrupt.ShouldStop()) Fail(statement, "was interrupted");
    next_ = target;
    return true;
  }
  if (statement.pipe == Word::kS) {
    if (!Run(issued)) return false;
  } else {
    auto& queue = queues_[int(statement.pipe)];
    if (queue.size() == kQueueDepth) return false;
    if (launch_.shuffled() || !queue.empty() || !Run(issued)) queue.push_back(issued);
  }
  ++next_;
  return true;
}

bool Core::Retire(std::deque<Issued>& queue) {
  if (queue.empty()) return false;
  const auto chosen = queue.begin() + (launch_.shuffled() ? ChooseAtRandom(queue) : 0);
  if (!Run(*chosen)) return false;
  queue.erase(chosen);
  return true;
}

// Picks a place in a pipe's queue. An instruction that finishes late may be overtaken by another
// such, whatever flags stand between them: a set holds nothing back, and a wait only holds back
// what follows it. Sets, barriers and all other instructions run when nothing is ahead of them.
size_t Core::ChooseAtRandom(const std::deque<Issued>& queue) {
  std::array<size_t, kReorderDepth> candidates{0};
  size_t count = 0;
  for (size_t place = 0; place < std::min(queue.size(), kReorderDepth); ++place) {
    const Statement& statement = *queue[place].statement;
    const bool is_wait = statement.opcode == Opcode::kWaitFlag;
    const bool is_set =
        statement.opcode == Opcode::kSetFlag || statement.opcode == Opcode::kSignalCore;
    if (is_wait ? IsRaised(queue[place]) : place == 0 || statement.finishes_late) {
      candidates[count++] = place;
    }
    if (!is_set && !statement.finishes_late) break;
  }
  return candidates[count > 1 ? random_() % count : 0];
}

bool Core::IsRaised(const Issued& flag) const {
  const auto& x = flag.arguments;
  return raised_[int(x[0].word)][int(x[1].word)] >> x[2].integer & 1;
}

bool Core::Run(const Issued& issued) {
  const Statement& statement = *issued.statement;
  if (SetsVariable(statement.opcode)) {
    variables_[statement.operands[0].value.constant] = RunScalar(issued);
    return true;
  }
  if (IsSynchronisation(statement.opcode)) return Synchronise(issued);
  if (launch_.shuffled() && statement.opcode == Opcode::kTload) FillWithNaN(issued.arguments[0]);
  try {
    launch_.execute(issued);
  } catch (const InstructionFault& fault) {
    Fail(statement, fault.what());
  }
  return true;
}

bool Core::Synchronise(const Issued& issued) {
  const Statement& statement = *issued.statement;
  const auto& x = issued.arguments;
  if (statement.opcode == Opcode::kPipeBarrier) return x[0].word != Word::kAll || Drained();

  if (statement.opcode == Opcode::kSetFlag || statement.opcode == Opcode::kWaitFlag) {
    const bool is_raised = IsRaised(issued);
    if (statement.opcode == Opcode::kWaitFlag && !is_raised) return false;
    if (statement.opcode == Opcode::kSetFlag && is_raised) Fail(statement, "sets a raised flag");
    raised_[int(x[0].word)][int(x[1].word)] ^= 1u << x[2].integer;
    return true;
  }

  const bool cube = lane_ == kCube;
  const bool signal = statement.opcode == Opcode::kSignalCore;
  auto& counters = cube == signal ? core_flags_.to_vector : core_flags_.to_cube;
  const int id = x[signal ? 1 : 0].integer;
  const int first = cube ? 0 : lane_;  // the cube deals with both vector cores
  const int last = cube ? 1 : lane_;
  if (!signal && !(counters[first][id] && counters[last][id])) return false;
  for (int lane = first; lane <= last; ++lane) {
    counters[lane][id] += signal ? 1 : -1;
    if (counters[lane][id] > launch_.program.core_flag_depth) Fail(statement, "overflows its flag");
  }
  return true;
}

bool Core::Drained() const {
  return std::all_of(queues_.begin(), queues_.end(), [](auto& queue) { return queue.empty(); });
}

void Core::Resolve(const Statement& statement, size_t number, Argument& argument) const {
  const Operand& operand = statement.operands[number];
  argument.word = operand.word;
  if (operand.kind != Operand::Kind::kMemory) {
    argument.integer = operand.value.Evaluate(variables_.data());
    argument.real = BitCast<float>(argument.integer);
    return;
  }
  auto clip = [&](const AffineExpr& valid, int64_t size) {
    return std::clamp<int64_t>(valid.EvaluateSaturated(variables_.data()), 0, size);
  };
  argument.dtype = operand.dtype;
  argument.rows = clip(operand.valid_rows, operand.rows);
  argument.columns = clip(operand.valid_columns, operand.columns);
  argument.row_step = operand.transposed ? 1 : operand.pitch;
  argument.column_step = operand.transposed ? operand.pitch : 1;
  if (argument.rows == 0 || argument.columns == 0) return;

  const Memory& memory = launch_.program.memories[operand.memory];
  const int64_t last =
      (argument.rows - 1) * argument.row_step + (argument.columns - 1) * argument.column_step;
  const int64_t start = operand.value.EvaluateSaturated(variables_.data());
  const int64_t end = start + (last + 1) * SizeOf(operand.dtype);
  if (start < 0 || end > memory.size) Fail(statement, DescribeOverrun(memory, start, end));
  argument.data = memories_[operand.memory] + start;
}

void Core::CheckFinished() const {
  for (const auto& queue : queues_) {
    if (!queue.empty()) Fail(*queue.front().statement, kDeadlock);
  }
  if (next_ < stream_.size()) Fail(stream_[next_], kDeadlock);
}

void Core::Fail(const Statement& statement, const std::string& fault) const {
  throw Fault(launch_.program, statement, fault);
}

}  // namespace ascend
