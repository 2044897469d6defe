// RMSProp for all leaves. The slots are s, then the mean gradient and the velocity where used.
#include <cmath>

#include "leaves.h"
#include "velocity.h"

namespace jk {
namespace {

template <typename T>
struct RmsProp {
  T rho, one_minus_rho, eps_inside, eps_outside, centered, has_velocity;
  Velocity<T> velocity;

  int SlotCount() const { return 1 + (centered != 0) + (has_velocity != 0); }

  void Advance(const Tile<T> tile, T* change) const {
    const RmsProp h = *this;
    T *s = tile.slots[0], *mean = tile.slots[1];
    const T pace = has_velocity != 0 ? 1 : velocity.pace;
    auto scaled = [=](T g, T s) {
      return pace * DivideOrZero(g, std::sqrt(s + h.eps_inside) + h.eps_outside);
    };
    if (centered != 0) {
      ForEach(tile.size, [=](int64_t i) {
        const T g = tile.PlusDecay(tile.g[i], i), deviation = g - mean[i];
        s[i] = h.rho * s[i] + h.rho * h.one_minus_rho * (deviation * deviation);
        change[i] = scaled(g, s[i]);
        mean[i] = h.rho * mean[i] + h.one_minus_rho * g;
      });
    } else {
      ForEach(tile.size, [=](int64_t i) {
        const T g = tile.PlusDecay(tile.g[i], i);
        s[i] = h.rho * s[i] + h.one_minus_rho * (g * g);
        change[i] = scaled(g, s[i]);
      });
    }
    if (has_velocity != 0) velocity.Advance(tile.size, tile.slots[SlotCount() - 1], change);
  }
};

void StepRmsProp(Call& call) {
  if (call.NextDtype() == ffi::F64) return StepElementwise<double, RmsProp<double>>(call);
  StepElementwise<float, RmsProp<float>>(call);
}

}  // namespace
}  // namespace jk

JK_EXPORT(jk_rmsprop, jk::StepRmsProp);
