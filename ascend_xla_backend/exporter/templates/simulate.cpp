// Compiles kernels for the host, through one of two modes of Huawei's PTO headers.
//
//   __CPU_SIM    computes the numbers, with a thread for each core. It ignores flags between pipes.
//   __COSTMODEL  compiles the device's own implementations, and so rejects what is illegal there.
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#ifdef __CPU_SIM
#include "simulator.h"
#else
#include "mock_device.h"
#endif

// Calls `core(group, lane)` for every core, a group at a time. The cube core's lane is negative.
inline void run_on_host(int groups, const std::function<void(int, int)>& core) {
  static std::mutex one_kernel_at_a_time;  // since ranks share the flags
  const std::lock_guard lock(one_kernel_at_a_time);
  for (int group = 0; group < groups; ++group) {
    std::vector<std::jthread> threads;
    for (int lane : {-1, 0, 1}) {
#ifdef __CPU_SIM
      threads.emplace_back([&, lane] {
        this_lane = lane;
        core(group, lane);
      });
#else
      std::thread(core, group, lane).join();  // its flags do not wait, and its trace is not shared
#endif
    }
  }
}

// This comes last, as it uses what the others define and redefine.
#include "kernel.h"
