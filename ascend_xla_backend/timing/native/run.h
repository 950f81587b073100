// What one run of the timing model is given, and what it finds. timing/engine.py mirrors these
// structures. Times are in cycles, and rates in bytes a cycle.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ascend::timing {

class L2Cache;

struct Hardware {
  double hbm_rate, hbm_write_cost, hbm_core_rate;
  double l2_rate, l2_bytes, l2_sharing_cost, l2_sharing_cycles;
  double memory_latency_cycles, row_cycles, issue_cycles, core_flag_cycles, queue_depth;
  double cube_icache_bytes, vector_icache_bytes;
};

// What a statement costs, apart from its traffic with global memory. See timing/costs.py.
struct Cost {
  double issue, work, latency, rate, slots, holds_issue;
};

// An array in global memory, with the bytes of it that the run moved.
struct Array {
  const std::byte* values;  // null unless the scalar units may read them
  int64_t address;          // for the workspace, that of group 0
  int64_t bypasses_l2;
  int64_t stays_in_l2;  // whether what is written reaches HBM only if L2 evicts it
  int64_t read, written, fetched;
};

enum class Cause : int32_t { kIssue, kWork, kLatency, kHbm, kL2, kSignal, kFetch };
inline constexpr int kCauses = 7;

// A time for which a pipe ran a statement, or waited at it.
inline constexpr int32_t kIssuing = -1;  // in place of a statement: any work of the scalar unit
struct Span {
  int32_t core, statement;  // the core is 0 for the cube, and 1 or 2 for a vector core
  double start, end;
};

// Statements are numbered through the cube's stream and then the vector cores'.
struct Run {
  const int64_t* words;
  const char* strings;
  Hardware hardware;
  const Cost* costs;         // by statement
  const int64_t* code;       // the address of each statement's code, and then the end of the last
  Array* arrays;             // the workspace first
  int64_t workspace_stride;  // from one group's workspace to the next
  L2Cache* l2;               // as earlier launches left it, or null for a cold one
  int64_t max_events;
  int64_t sample_events;  // if not 0, a run of over four times as many may be extrapolated

  double cycles, hbm_busy, l2_read_busy, l2_write_busy;
  int64_t written_back, last_group;
  int64_t events;  // those that were simulated
  double scale;  // the whole run's work over the work that was simulated, to which the rest refers
  double* busy;  // by group, core and pipe
  int64_t* counts;   // how often each statement ran
  int64_t* guesses;  // how often it depended on a value that is not known

  double* path;         // if not null, gets the critical path's cycles by statement and cause
  int64_t path_window;  // the steps to hold at once while finding it
  Span* spans;          // if not null, gets the first spans of `traced_group`
  int64_t traced_group, max_spans, span_count;
};

}  // namespace ascend::timing
