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
#define aclFloat16 MockFloat16  // the mocks' own, which would clash with ACL's
#include <pto/common/type.hpp>
#undef aclFloat16

#define __global__
#define __gm__
#define __ubuf__
#define __cbuf__
#define __fbuf__
#define __ca__
#define __cb__
#define __cc__

#endif

#undef __COSTMODEL
#define LAUNCH(kernel, groups, stream) (static_cast<void>(stream), kernel)
#include "launch.cpp"
