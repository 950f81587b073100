#include "global_memory.h"

#include <algorithm>
#include <cmath>

namespace ascend::timing {
namespace {

constexpr int64_t kBurstLines = 32;
constexpr int64_t kBlockBytes = 32;

}  // namespace

GlobalMemory::GlobalMemory(Run& run, L2Cache& cache)
    : run_(run),
      hardware_(run.hardware),
      cache_(cache),
      hbm_{run.hbm_busy},
      l2_reads_{run.l2_read_busy},
      l2_writes_{run.l2_write_busy} {
  for (size_t readers = 1; readers < sharing_costs_.size(); ++readers) {
    sharing_costs_[readers] = 1 + hardware_.l2_sharing_cost * std::log2(readers);
  }
}

double GlobalMemory::Channel::Serve(double now, double cycles) {
  if (cycles == 0) return now;
  busy += cycles;
  return free = std::max(free, now) + cycles;
}

Burst GlobalMemory::Move(Transfer& transfer, double now, int core, double rate) {
  Demand demand;
  double work = 0;
  for (int64_t lines = kBurstLines; transfer.rows > 0 && lines > 0;) {
    const int64_t skipped = (transfer.address + transfer.moved) % kLineBytes;
    const int64_t left = transfer.row_bytes - transfer.moved;
    const int64_t bytes = left <= kBurstLines * kLineBytes ? left : lines * kLineBytes - skipped;
    work += MoveRun(transfer, bytes, now, core, rate, demand);
    lines -= (skipped + bytes + kLineBytes - 1) / kLineBytes;
    if ((transfer.moved += bytes) == transfer.row_bytes) {
      transfer.address += transfer.stride;
      transfer.moved = 0;
      --transfer.rows;
    }
  }
  transfer.array->fetched += demand.fetched * kLineBytes;
  run_.written_back += demand.written_back * kLineBytes;
  const double hbm_lines = demand.fetched + demand.written_back * hardware_.hbm_write_cost;
  const double from_hbm = hbm_.Serve(now, hbm_lines * kLineBytes / hardware_.hbm_rate);
  Channel& l2 = transfer.writes ? l2_writes_ : l2_reads_;
  const double from_l2 = l2.Serve(now, demand.l2_lines * kLineBytes / hardware_.l2_rate);
  const double delay = std::max(0.0, std::max(from_hbm, from_l2) - now - work);
  return {work, delay, from_hbm > from_l2 ? Cause::kHbm : Cause::kL2};
}

// Moves `bytes` of the current row, and returns the core's own cycles for them.
double GlobalMemory::MoveRun(Transfer& transfer, int64_t bytes, double now, int core, double rate,
                             Demand& demand) {
  const uint64_t start = transfer.address + transfer.moved, end = start + bytes;
  const uint64_t first = start / kLineBytes, last = (end - 1) / kLineBytes;
  int64_t misses = 0, missed_bytes = 0;
  for (uint64_t line = first + (first == transfer.last_line); line <= last; ++line) {
    if (Touch(transfer, line, now, core, demand)) continue;
    ++misses;
    missed_bytes += std::min(end, (line + 1) * kLineBytes) - std::max(start, line * kLineBytes);
  }
  transfer.last_line = last;
  // A row that starts inside a block and crosses lines moves each of them whole, and if one
  // misses, all are fetched.
  if (start % kBlockBytes && first != last) {
    bytes = (last - first + 1) * kLineBytes;
    misses = misses ? last - first + 1 : 0;
    missed_bytes = misses * kLineBytes;
  }
  demand.fetched += misses;
  const double miss_rate = std::min(rate, hardware_.hbm_core_rate);
  return std::max(hardware_.row_cycles, (bytes - missed_bytes) / rate + missed_bytes / miss_rate);
}

// Says whether the line can be had without a fetch. L2 spends a whole line's time on any part.
bool GlobalMemory::Touch(const Transfer& transfer, uint64_t number, double now, int core,
                         Demand& demand) {
  if (!transfer.cached || !cache_.Exists()) {
    demand.written_back += transfer.writes;
    return transfer.writes && !transfer.adds;
  }
  const auto [line, hit, wrote_back] = cache_.Touch(number);
  demand.written_back += wrote_back;
  now += cache_.epoch;
  if (transfer.writes || now > line->since + hardware_.l2_sharing_cycles) line->readers = 0;
  if (transfer.writes) {
    demand.l2_lines += 1;
    // A result must reach HBM in the end. L2 is full of the lines that earlier launches wrote, so
    // each line that this one writes pushes one out, and HBM is charged for it now.
    line->owes_write = transfer.array->stays_in_l2;
    demand.written_back += !line->owes_write && !line->written;
    line->written = true;
    return hit || !transfer.adds;
  }
  if (!line->readers) line->since = now;
  line->readers |= uint64_t{1} << core % 64;
  demand.l2_lines += sharing_costs_[__builtin_popcountll(line->readers)];
  return hit;
}

}  // namespace ascend::timing
