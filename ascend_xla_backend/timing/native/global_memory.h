// The L2 cache and HBM, whose bandwidth all cores share.
#pragma once

#include <array>

#include "l2_cache.h"
#include "run.h"

namespace ascend::timing {

// What is left of a load or a store.
struct Transfer {
  Array* array;
  uint64_t address;  // of the current row
  int64_t rows, row_bytes, stride;
  bool writes, cached;
  bool adds = false;  // whether it adds to what is there, and so needs the line's old value
  int64_t moved = 0;  // bytes of the current row
  uint64_t last_line = ~0ull;
};

// A transfer moves a burst at a time, so that those under way together take turns.
struct Burst {
  double work;   // how long the core needs for it, with the chip to itself
  double delay;  // how much longer it took
  Cause cause;   // of the delay
};

class GlobalMemory {
 public:
  GlobalMemory(Run& run, L2Cache& cache);

  // Calls must come in order of `now`. `rate` is the core's own, to or from L2.
  Burst Move(Transfer& transfer, double now, int core, double rate);

 private:
  // Serves demands one after another, in the order that they come.
  struct Channel {
    double& busy;
    double free = 0;

    double Serve(double now, double cycles);
  };
  struct Demand {
    double l2_lines = 0;
    int64_t fetched = 0, written_back = 0;  // in lines
  };

  double MoveRun(Transfer& transfer, int64_t bytes, double now, int core, double rate, Demand&);
  bool Touch(const Transfer& transfer, uint64_t number, double now, int core, Demand& demand);

  Run& run_;
  const Hardware hardware_;
  L2Cache& cache_;
  Channel hbm_, l2_reads_, l2_writes_;
  std::array<double, 65> sharing_costs_;  // by the number of cores that read a line
};

}  // namespace ascend::timing
