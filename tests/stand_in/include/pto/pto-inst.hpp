// All that the host pass of a kernel needs of the PTO headers and of the device compiler.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define AICORE
#define __gm__
#define __global__
