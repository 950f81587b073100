// Paged attention with an online softmax, for one key-value head and a tile of its queries.
#pragma once

#include "attention_few.h"
#include "attention_panels.h"

namespace ling {
namespace {

void Attend(const Attention& work, float* scratch) {
  if (work.queries <= kFewQueries && work.width % kLanes == 0 && work.rank % kLanes == 0) {
    return work.is_bfloat16 ? AttendFew<uint16_t>(work, scratch) : AttendFew<float>(work, scratch);
  }
#ifdef LING_BFLOAT_DOTS
  if (work.is_narrow && work.is_bfloat16 && work.width % 2 == 0) {
    return AttendInPanels<BfloatPairs>(work, scratch);
  }
#endif
  AttendInPanels<SingleFloats>(work, scratch);
}

}  // namespace
}  // namespace ling
