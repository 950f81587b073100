// What main.cpp asks of launch.cpp, which uses a card, or of simulate.cpp, which does not.
#pragma once

#include <cstdint>
#include <vector>

using Bytes = std::vector<uint8_t>;

// Runs the kernel. `arrays` are its arguments in order, and are updated in place.
void run(std::vector<Bytes>& arrays);
