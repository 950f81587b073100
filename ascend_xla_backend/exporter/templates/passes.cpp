// Stands in for one of the three passes of CANN's compiler: __DAV_VEC__, __DAV_CUBE__ or the host.
// The cost model's mocks supply what that compiler has built in.
#if defined(__DAV_VEC__) || defined(__DAV_CUBE__)

#include "mock_device.h"

#define __CCE_AICORE__ 220
constexpr int SINGLE_CACHE_LINE = 0;
void dcci(const void* place, int extent);
int64_t get_block_idx();

#else

// The host has the keywords and the plain types, and none of the intrinsics.
#include <pto/common/type.hpp>
#include <pto/costmodel/common/qualifiers.hpp>

#endif

#undef __COSTMODEL
#include "kernel.h"

// The launcher names the entry point in every pass.
auto* const entry_point = &KERNEL;
