// One core in time: a scalar unit that issues in order, and a queue for each pipe.
//
// Only traffic with global memory depends on what other groups do. So a core runs ahead as far as
// its flags allow, and a pipe stops at each transfer until the chip has served it.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <queue>

#include "global_memory.h"
#include "history.h"
#include "instruction_cache.h"
#include "variables.h"

namespace ascend::timing {

inline constexpr int kCoresInGroup = 3;  // the cube, then the two vector cores
inline constexpr int kFlagIds = 16;

// A pipe that is ready for the next burst of its transfer.
struct Request {
  double time;
  int core, pipe;

  bool operator>(const Request& other) const {
    return time != other.time ? time > other.time
                              : core * kPipes + pipe > other.core * kPipes + other.pipe;
  }
};

// What all cores share.
struct Shared {
  const Program& program;
  Run& run;
  History& history;
  GlobalMemory memory;
  std::vector<double> weights;  // by statement: roughly its cycles, as a measure of progress
  std::priority_queue<Request, std::vector<Request>, std::greater<>> requests{};
  int64_t events = 0;
};

// The signals on their way between a cube and one of its vector cores, by id.
struct Link {
  std::array<std::deque<Moment>, kFlagIds> to_cube, to_vector;
};

class Core {
 public:
  // `number` counts cores over the whole chip. `links` are the two of its group.
  Core(Shared& shared, int number, Link* links);

  // Runs until it needs another core or global memory. Says whether anything moved.
  bool Advance();

  // Moves a burst for a pipe that has asked. Says whether that ended its transfer.
  bool Serve(int pipe);

  // When its last statement ended. Throws if it is stuck.
  Moment Finish() const;

  // The weight of the statements that it has finished.
  double progress() const { return progress_; }

  // Runs only the scalar code, with no clock, and adds to `counts` how often each statement runs.
  // It takes one from `budget` for each, and throws if that runs out.
  void DryRun(std::vector<int64_t>& counts, int64_t& budget);

 private:
  struct Queued {
    int statement;
    Moment issued, started;
    Transfer transfer;
  };
  struct Pipe {
    // A ring. From `oldest` on, entries hold slots; from `next` on, they have yet to run.
    std::vector<Queued> queue;
    uint32_t oldest = 0, next = 0, end = 0;
    int slots = 0;
    bool in_transfer = false;
    Moment free, done;  // when it can start another, and when all that it started has ended

    Queued& at(uint32_t position) { return queue[position & (queue.size() - 1)]; }
  };
  static constexpr int kScalarCacheLines = 256, kScalarLineBytes = 64;

  // The scalar unit.
  bool Issue();
  void Fetch();
  void Execute(const Statement& statement);
  void Branch(const Statement& statement);
  void AwaitScalar(const Operand& window);
  Value Load(const Operand& window);
  bool Enqueue(const Statement& statement);
  Transfer Locate(const Operand& window, bool writes);
  bool Drain(int first_pipe, int last_pipe);
  void Spend(double cycles, Cause cause = Cause::kIssue);

  // The other pipes, and what S shares with them.
  bool Start(int pipe);
  void RequestOrComplete(int pipe);
  void Complete(int pipe);
  bool Synchronise(int statement, Moment& free, Moment done);
  bool Signal(int statement, int id, Moment done);
  bool AwaitSignal(int id, Moment& free);

  void Record(int statement, double start, double end);
  void Count(int statement);
  void CheckLimit(int statement) const;
  const Statement& At(int statement) const { return stream_[statement - first_]; }
  [[noreturn]] void Fail(int statement, const std::string& fault) const;

  Shared& shared_;
  Run& run_;
  const int number_, group_, role_;  // the role is 0 for the cube
  Link* const links_;
  const std::vector<Statement>& stream_;
  const int first_, end_;  // the numbers of its statements
  double* const busy_;     // by pipe
  const bool traced_;

  int next_;
  Moment now_;
  double progress_ = 0;
  int holding_pipe_ = 0;  // one that must drain before issue goes on, unless it is S
  int64_t open_span_ = -1;
  Variables variables_;
  std::vector<char>
      in_guessed_loop_;  // by statement: whether a loop of unknown length is under way
  InstructionCache instruction_cache_;
  int fetched_ = -1;  // the statement whose code is at hand, while it waits to issue
  std::array<uint64_t, kScalarCacheLines> scalar_cache_{};
  std::array<Pipe, kPipes> pipes_;
  std::optional<Moment> flags_[kPipes][kPipes][kFlagIds];
};

}  // namespace ascend::timing
