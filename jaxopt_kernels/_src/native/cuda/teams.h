// Shares rows out among teams of lanes. A warp then has several narrow rows under way at once, and
// finding a row is paid for once in several packs.
#pragma once

#include "grid.h"

namespace jk::cuda {

class Teams {
 public:
  Teams() = default;

  // A lane gets up to `packs_of_lane`, but a team has enough lanes to move 32 elements at once.
  Teams(int64_t row_size, bool packs, int packs_of_lane, int most_lanes = kThreads) {
    for (int64_t held = packs ? kPackSize : 1; lanes() < most_lanes; held *= 2, ++log_lanes_) {
      if (held * (held < kWarpSize ? 1 : packs_of_lane) >= row_size) break;
    }
  }

  JK_PORTABLE int lanes() const { return 1 << log_lanes_; }
  JK_DEVICE int LaneOf(int thread) const { return thread & (lanes() - 1); }
  int Blocks(int64_t rows) const { return BlocksFor(rows, kThreads >> log_lanes_); }

  // Calls visit(row) for each of this block's rows that falls to the thread's team.
  template <typename Visit>
  JK_DEVICE void ForEachRow(Share share, uint32_t rows, int thread, const Visit& visit) const {
    const uint32_t teams = kThreads >> log_lanes_;
    JK_UNROLL_BY(1)
    for (uint32_t row = share.index * teams + (thread >> log_lanes_); row < rows;
         row += share.count * teams) {
      visit(row);
    }
  }

  // Calls visit(first column) for each of a row's packs that falls to the thread.
  template <int V, typename Visit>
  JK_DEVICE void ForEachColumn(int64_t row_size, int thread, const Visit& visit) const {
    JK_UNROLL_BY(1)
    for (int64_t column = LaneOf(thread) * V; column < row_size; column += lanes() * V) {
      visit(column);
    }
  }

 private:
  int log_lanes_ = 0;
};

}  // namespace jk::cuda
