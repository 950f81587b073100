// The library as one source file, which CANN's compiler builds in one step. It compiles the file
// for the vector core, for the cube core and for the host, and only the last needs the interface.
#include "kernel.h"

#ifndef __CCE_AICORE__
#include "library.cpp"
#endif
