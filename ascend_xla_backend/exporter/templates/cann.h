// The ACL and HCCL interfaces: CANN's own, or those that serve Huawei's CPU simulator.
#pragma once

#ifdef WITHOUT_CANN
#include "without_cann.h"
#else
#include <acl/acl.h>
#ifdef WITH_COLLECTIVES
#include <hccl/hccl.h>
#endif
#endif
