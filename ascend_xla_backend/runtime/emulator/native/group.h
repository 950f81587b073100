// One core group: a cube core and two vector cores, run by turns on the calling thread.
#pragma once

#include "core.h"

namespace ascend {

// Throws std::runtime_error if the program goes out of bounds, misuses a flag or deadlocks.
void RunGroup(const Launch& launch, int group);

}  // namespace ascend
