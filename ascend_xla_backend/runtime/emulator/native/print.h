// PRINT, which hands its two windows to Python. ../printing.py says what they hold.
#pragma once

#include "execute.h"

namespace ascend {

void Print(const Argument& header, const Argument& record);

}  // namespace ascend
