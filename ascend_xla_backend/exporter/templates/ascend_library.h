// The C interface of a library that ling-jax exported. It holds one function or several.
//
// The caller owns the device, the stream, the communicators and all memory:
//
//   1. Check that `ascend_library()->version` is ASCEND_LIBRARY_VERSION.
//   2. Copy the library's constants to each device, once.
//   3. Allocate a function's workspace and arrays.
//   4. Call `ascend_launch` as often as you like.
#ifndef ASCEND_LIBRARY_H_
#define ASCEND_LIBRARY_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ASCEND_LIBRARY_VERSION 1

// A dense row-major array in device memory.
typedef struct AscendArray {
  const char* name;
  const char* dtype;  // f32, f16, bf16, i32, i16, i8, u32, u16 or u8
  uint32_t dimensions;
  const int64_t* shape;
  uint64_t bytes;
  uint32_t is_read;     // The function needs what it holds.
  uint32_t is_written;  // If it is also read, it is updated in place.
} AscendArray;

typedef struct AscendFunction {
  const char* name;
  // Its arguments, and then each result that is not one of them.
  uint32_t array_count;
  const AscendArray* arrays;
  // Where each of its results is in `arrays`.
  uint32_t result_count;
  const uint32_t* results;
  uint64_t workspace_bytes;
  // It has a loop or a branch between kernels, and waits for the stream to read each condition.
  // Such a function cannot be captured in a graph. No other function ever waits.
  uint32_t reads_conditions;
} AscendFunction;

// A division of all the ranks into groups of one size. Each group needs an HCCL communicator.
typedef struct AscendGrouping {
  uint32_t group_size;
  // Every rank, group by group. A rank's place in its group is its rank in the communicator.
  const uint32_t* ranks;
} AscendGrouping;

typedef struct AscendLibrary {
  uint32_t version;     // This field comes first in every version.
  const char* chip;     // What it was compiled for, such as "910B3".
  uint32_t cube_cores;  // The most that any of its kernels asks for.
  uint32_t ranks;
  uint32_t function_count;
  const AscendFunction* functions;
  uint32_t grouping_count;
  const AscendGrouping* groupings;
  uint64_t constant_bytes;
  const void* constants;  // In host memory. They are the same for every rank.
} AscendLibrary;

// One rank's part in one call. These pointers need only last until `ascend_launch` returns, but
// the device memory must last until the stream has finished with it.
typedef struct AscendCall {
  void* stream;           // An aclrtStream of the calling thread's device.
  void* const* arrays;    // A device pointer for each of the function's arrays.
  const void* constants;  // The device's copy of the library's constants.
  // Device memory that is aligned to 512 bytes. It keeps nothing between calls, so calls on one
  // stream may share it.
  void* workspace;
  uint32_t rank;
  void* const* communicators;  // This rank's HcclComm in each of the library's groupings.
  int32_t timeout_ms;          // The longest wait for a condition.
} AscendCall;

__attribute__((visibility("default"))) const AscendLibrary* ascend_library(void);

// Queues a function's kernels and collectives on the call's stream. It allocates nothing.
//
// It returns 0, or the code of the ACL or HCCL call that failed, or -1 if the call itself is wrong.
// A fault in a kernel shows only when the stream is next synchronised.
__attribute__((visibility("default"))) int ascend_launch(uint32_t function, const AscendCall* call);

// Names the ACL or HCCL function at which this thread's last launch failed, or says what was wrong.
__attribute__((visibility("default"))) const char* ascend_last_error(void);

#ifdef __cplusplus
}
#endif

#endif  // ASCEND_LIBRARY_H_
