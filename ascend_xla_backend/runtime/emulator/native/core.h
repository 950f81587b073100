// One core: a scalar unit that issues instructions in order, and a queue for each pipe.
#pragma once

#include <deque>
#include <random>
#include <stdexcept>

#include "execute.h"
#include "interrupt.h"

namespace ascend {

inline constexpr int kMaxFlags = 16;
using Counters = std::array<int, kMaxFlags>;

// A group's cross-core flags. The cube's signal reaches both vector cores, and it waits for both.
struct CoreFlags {
  std::array<Counters, 2> to_cube{}, to_vector{};
};

struct Launch {
  const Program& program;
  std::vector<std::byte*> arrays;  // the memories that follow the workspace
  Executor execute;
  int64_t seed;  // negative to run in program order; otherwise it picks an order that flags allow
  InterruptWatch& interrupt;

  bool shuffled() const { return seed >= 0; }
};

class Core {
 public:
  static constexpr int kCube = -1;  // in place of a vector core's lane

  Core(const Launch& launch, int group, int lane, std::vector<std::byte*> memories,
       CoreFlags& flags, std::mt19937_64& random);

  // Each does one step of the scalar unit or of another pipe, and says whether it could.
  bool Step(int pipe) { return pipe == int(Word::kS) ? Issue() : Retire(queues_[pipe]); }

  // Throws unless the stream has ended with nothing pending.
  void CheckFinished() const;

 private:
  bool Issue();
  bool Retire(std::deque<Issued>& queue);
  size_t ChooseAtRandom(const std::deque<Issued>& queue);
  bool IsRaised(const Issued& flag) const;
  bool Run(const Issued& issued);
  bool Synchronise(const Issued& issued);
  bool Drained() const;
  void Resolve(const Statement& statement, size_t number, Argument& argument) const;
  [[noreturn]] void Fail(const Statement& statement, const std::string& fault) const;

  const Launch& launch_;
  const std::vector<Statement>& stream_;
  const int lane_;
  const std::vector<std::byte*> memories_;
  CoreFlags& core_flags_;
  std::mt19937_64& random_;
  size_t next_ = 0;
  std::vector<int64_t> variables_;
  std::array<std::deque<Issued>, kPipes> queues_;
  std::array<std::array<uint32_t, kPipes>, kPipes> raised_{};  // a bit for each flag id
};

}  // namespace ascend
