// A few neighbouring threads of one warp, which combine their values by shuffles.
#pragma once

#include <functional>

#include "device.h"

namespace jk::cuda {

// Each of the `count` threads must make the same calls. `own` is the caller's place among them.
struct Lanes {
  int own, count;

  // Only the first lane gets the result.
  template <typename T, typename Combine>
  JK_DEVICE T ToFirst(T x, const Combine& combine) const {
    for (int distance = 1; distance < count; distance *= 2) {
      const bool has_partner = own + distance < count;
      const T other = From(has_partner ? own + distance : own, x);
      if (has_partner) x = combine(x, other);
    }
    return x;
  }

  template <typename T>
  JK_DEVICE T From(int lane, T x) const {
    const int first = LaneInWarp() - own;
    return Shuffle(UINT32_MAX >> (kWarpSize - count) << first, x, first + lane);
  }
};

}  // namespace jk::cuda
