// RMSProp for all leaves. The slots are s, then the mean gradient and the velocity where used.
#include <cmath>

#include "leaves.h"
#include "../math/velocity.h"

namespace jk {
namespace {

template <typename T>
struct RmsProp {
  T rho, one_minus_rho, eps_inside, eps_outside, centered, has_velocity;
  Velocity<T> velocity;

  int SlotCount() const { return 1 + (centered != 0) + (has_velocity != 0); }

  void Advance(const Tile<T>& tile) const {
    if (centered != 0) return has_velocity != 0 ? Loop<true, true>(tile) : Loop<true, false>(tile);
    has_velocity != 0 ? Loop<false, true>(tile) : Loop<false, false>(tile);
  }

  template <bool kCentered, bool kHasVelocity>
  void Loop(const Tile<T> tile) const {
    ForEach(tile.size, [tile, h = *this](int64_t i) {
      const T g = tile.PlusDecay(tile.g[i], i);
      T s = tile.slots[0][i];
      if constexpr (kCentered) {
        const T mean = tile.slots[1][i];
        s = h.rho * s + h.rho * h.one_minus_rho * ((g - mean) * (g - mean));
        tile.slots[1][i] = h.rho * mean + h.one_minus_rho * g;
      } else {
        s = h.rho * s + h.one_minus_rho * (g * g);
      }
      tile.slots[0][i] = s;
      const T scaled = DivideOrZero(g, std::sqrt(s + h.eps_inside) + h.eps_outside);
      if constexpr (kHasVelocity) {
        tile.Move(i, h.velocity.Advance(tile.slots[1 + kCentered][i], scaled));
      } else {
        tile.Move(i, h.velocity.pace * scaled);
      }
    });
  }
};

void StepRmsProp(Call& call) {
  if (call.NextDtype() == ffi::F64) return StepElementwise<double, RmsProp<double>>(call);
  StepElementwise<float, RmsProp<float>>(call);
}

}  // namespace
}  // namespace jk

JK_EXPORT(jk_rmsprop, jk::StepRmsProp);
