// Runs the kernel on the host, through one of two modes of Huawei's PTO headers.
//
//   __CPU_SIM    computes the numbers, with a thread for each core. It ignores flags between pipes.
//   __COSTMODEL  compiles the device's own implementations, and so rejects what is illegal there.
#include <thread>
#include <utility>

#include "arguments.h"
#include "host.h"

#ifdef __CPU_SIM
#include "simulator.h"
#else
#include "mock_device.h"
#endif

// This comes last, as it uses what those two redefine.
#include "kernel.h"

namespace {

template <size_t... I>
void run_core(int group, int lane, std::vector<Bytes>& arrays, std::index_sequence<I...>) {
#ifdef __CPU_SIM
  this_lane = lane;
#endif
  lane < 0 ? cube_core(group, arrays[I].data()...) : vector_core(group, lane, arrays[I].data()...);
}

}  // namespace

void run(std::vector<Bytes>& arrays) {
  for (int group = 0; group < kGroups; ++group) {
    std::vector<std::thread> cores;
    for (int lane : {-1, 0, 1}) {
      cores.emplace_back(
          [&, lane] { run_core(group, lane, arrays, std::make_index_sequence<kArgumentCount>()); });
#ifdef __COSTMODEL
      cores.back().join();  // its flags do not wait, and its trace is not shared safely
      cores.pop_back();
#endif
    }
    for (std::thread& core : cores) core.join();
  }
}
