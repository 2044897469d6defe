// Momentum for all leaves. The slot is the velocity.
#include "leaves.h"
#include "velocity.h"

namespace jk {
namespace {

template <typename T>
struct Momentum {
  T batch_size;
  Velocity<T> velocity;

  int SlotCount() const { return 1; }

  void Advance(const Tile<T> tile, T* change) const {
    ForEach(tile.size, [=, batch_size = batch_size](int64_t i) {
      change[i] = tile.PlusDecay(batch_size == 1 ? tile.g[i] : tile.g[i] / batch_size, i);
    });
    velocity.Advance(tile.size, tile.slots[0], change);
  }
};

void StepMomentum(Call& call) {
  if (call.NextDtype() == ffi::F64) return StepElementwise<double, Momentum<double>>(call);
  StepElementwise<float, Momentum<float>>(call);
}

}  // namespace
}  // namespace jk

JK_EXPORT(jk_momentum, jk::StepMomentum);
