// Momentum for all leaves. The slot is the velocity.
#include "leaves.h"
#include "../math/velocity.h"

namespace jk {
namespace {

template <typename T>
struct Momentum {
  T batch_size;
  Velocity<T> velocity;

  int SlotCount() const { return 1; }

  void Advance(const Tile<T> tile) const {
    ForEach(tile.size, [tile, h = *this](int64_t i) {
      const T g = tile.PlusDecay(tile.g[i] / h.batch_size, i);
      tile.Move(i, h.velocity.Advance(tile.slots[0][i], g));
    });
  }
};

void StepMomentum(Call& call) {
  if (call.NextDtype() == ffi::F64) return StepElementwise<double, Momentum<double>>(call);
  StepElementwise<float, Momentum<float>>(call);
}

}  // namespace
}  // namespace jk

JK_EXPORT(jk_momentum, jk::StepMomentum);
