// The device's clock. If the test chose a chip, it asks the timing model, through service.py.
#pragma once

#include <stand_in_launch.h>

#include <optional>

#include "memory.h"

namespace stand_in {

// Returns a launch's microseconds, if there is a chip to model.
std::optional<double> ModelledTime(int device, const Kernel& kernel,
                                   const std::vector<uint8_t*>& pointers,
                                   const std::vector<Span>& spans);

// Tells the model that a copy or a fill has replaced some bytes in HBM.
void DropFromL2(int device, const void* pointer, size_t size);

}  // namespace stand_in
