// HCCL's types and reductions, with the arithmetic of runtime/emulator/collectives.py.
#pragma once

#include <hccl/hccl.h>
#include <numbers.h>

#include "call.h"

namespace stand_in {

inline size_t SizeOf(HcclDataType type) {
  switch (type) {
    case HCCL_DATA_TYPE_INT8:
    case HCCL_DATA_TYPE_UINT8: return 1;
    case HCCL_DATA_TYPE_INT16:
    case HCCL_DATA_TYPE_UINT16:
    case HCCL_DATA_TYPE_FP16:
    case HCCL_DATA_TYPE_BFP16: return 2;
    case HCCL_DATA_TYPE_INT32:
    case HCCL_DATA_TYPE_UINT32:
    case HCCL_DATA_TYPE_FP32: return 4;
    case HCCL_DATA_TYPE_INT64:
    case HCCL_DATA_TYPE_UINT64:
    case HCCL_DATA_TYPE_FP64: return 8;
    default: throw Misuse(HCCL_E_NOT_SUPPORT, "HCCL cannot move that type");
  }
}

template <class Wide>
Wide Combine(HcclReduceOp operation, Wide a, Wide b) {
  switch (operation) {
    case HCCL_REDUCE_SUM: return a + b;
    case HCCL_REDUCE_PROD: return a * b;
    case HCCL_REDUCE_MAX: return ascend::Max(a, b);
    default: return ascend::Min(a, b);
  }
}

using Bytes = std::vector<std::byte>;

// Combines the parts in rank order, and rounds once.
template <class Element, class Wide>
Bytes Reduce(HcclReduceOp operation, const std::vector<const std::byte*>& parts, size_t size) {
  Bytes result(size);
  Element* totals = reinterpret_cast<Element*>(result.data());
  const auto* const* ranks = reinterpret_cast<const Element* const*>(parts.data());
  const size_t rank_count = parts.size();
  for (size_t i = 0; i < size / sizeof(Element); ++i) {
    Wide total = ranks[0][i];
    for (size_t rank = 1; rank < rank_count; ++rank) {
      total = Combine<Wide>(operation, total, ranks[rank][i]);
    }
    totals[i] = Element(total);
  }
  return result;
}

using Reducer = Bytes (*)(HcclReduceOp, const std::vector<const std::byte*>&, size_t);

// The types are those that hccl.h lists for HcclAllReduce.
inline Reducer ReducerOf(HcclDataType type, HcclReduceOp operation) {
  Require(operation <= HCCL_REDUCE_MIN, "there is no such reduction", HCCL_E_PARA);
  switch (type) {
    case HCCL_DATA_TYPE_INT8: return Reduce<int8_t, int64_t>;
    case HCCL_DATA_TYPE_INT16: return Reduce<int16_t, int64_t>;
    case HCCL_DATA_TYPE_INT32: return Reduce<int32_t, int64_t>;
    case HCCL_DATA_TYPE_FP16: return Reduce<ascend::Half, float>;
    case HCCL_DATA_TYPE_BFP16: return Reduce<ascend::BFloat16, float>;
    case HCCL_DATA_TYPE_FP32: return Reduce<float, float>;
    default: throw Misuse(HCCL_E_NOT_SUPPORT, "HCCL cannot reduce that type");
  }
}

}  // namespace stand_in
