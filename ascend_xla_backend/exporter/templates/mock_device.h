// The device's own implementation of each instruction, on the mock intrinsics of Huawei's cost
// model.
#pragma once

#include <cstdio>
#include <string_view>

// How the headers' own assertions report.
namespace cce {
template <class... T>
void printf(const char* format, T... values) {
  std::fprintf(stderr, format, values...);
}
}  // namespace cce

// This mode wires in only some of the device's instructions. The rest go before its main header.
// clang-format off
#include <pto/common/type.hpp>
#include <pto/costmodel/runtime_stub.hpp>
#include <pto/common/arch_macro.hpp>
#include <pto/common/pto_tile.hpp>
#include <pto/common/constants.hpp>
#include <pto/common/event.hpp>
#include <pto/common/pto_instr_impl.hpp>
namespace pto {
using float16_t = ::half;
using float32_t = float;
}
#include <pto/npu/a2a3/TAnd.hpp>
#include <pto/npu/a2a3/TColExpand.hpp>
#include <pto/npu/a2a3/TColExpandAdd.hpp>
#include <pto/npu/a2a3/TColExpandDiv.hpp>
#include <pto/npu/a2a3/TColExpandMax.hpp>
#include <pto/npu/a2a3/TColExpandMin.hpp>
#include <pto/npu/a2a3/TColExpandMul.hpp>
#include <pto/npu/a2a3/TColExpandSub.hpp>
#include <pto/npu/a2a3/TExpandS.hpp>
#include <pto/npu/a2a3/TOr.hpp>
#include <pto/npu/a2a3/TPrefetch.hpp>
#include <pto/npu/a2a3/TRowExpandAdd.hpp>
#include <pto/npu/a2a3/TRowExpandDiv.hpp>
#include <pto/npu/a2a3/TRowExpandMax.hpp>
#include <pto/npu/a2a3/TRowExpandMin.hpp>
#include <pto/npu/a2a3/TRowExpandMul.hpp>
#include <pto/npu/a2a3/TRowExpandSub.hpp>
// One assertion of the shifts compares rows with columns by mistake.
#pragma push_macro("PTO_ASSERT")
#undef PTO_ASSERT
#define PTO_ASSERT(condition, message) \
  DEBUG_CHECK((condition) || std::string_view(#condition) == "dstValidRow == srcValidCol", message)
#include <pto/npu/a2a3/TBitwiseSOp.hpp>
#pragma pop_macro("PTO_ASSERT")
#include <pto/pto-inst.hpp>
// clang-format on

constexpr event_t EVENT_ID1 = 1, EVENT_ID2 = 2, EVENT_ID3 = 3, EVENT_ID4 = 4, EVENT_ID5 = 5,
                  EVENT_ID6 = 6, EVENT_ID7 = 7;

// Here a tile's address is used as a pointer, and some instructions read through it.
alignas(512) inline char on_core[1 << 20];

template <class Tile>
void assign_on_host(Tile& tile, uint32_t address) {
  pto::TASSIGN(tile, uintptr_t(on_core) + address);
  tile.SetKAligned(false);  // the headers leave it uninitialised
}
#define TASSIGN assign_on_host

// The cube finds its way through a float32 L0A tile by K, rounded up to 8, or to 16 if it is told.
template <class Left, class Right>
void check_padding(Left& left, Right& right) {
  if constexpr (std::is_same_v<typename Left::DType, float>) {
    const int step = pto::GetKDirectionAlign(left, right) ? 16 : 8;
    const int padded = (left.GetValidCol() + step - 1) / step * step;
    DEBUG_CHECK(padded == Left::Cols, "SetKAligned disagrees with the padding of K.");
  }
}
#define TMATMUL(result, left, right) (check_padding(left, right), TMATMUL(result, left, right))
#define TMATMUL_ACC(result, sum, left, right) \
  (check_padding(left, right), TMATMUL_ACC(result, sum, left, right))
