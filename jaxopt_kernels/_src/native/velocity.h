// The momentum rule, which RMSProp applies too.
#pragma once

#include "isa.h"

namespace jk {

// The learning rate is in `push` or in `pace`; the other is 1.
template <typename T>
struct Velocity {
  T beta, push, damping, nesterov, pace;

  // Turns each gradient in x into its change.
  void Advance(int64_t size, T* trace, T* x) const {
    ForEach(size, [=, h = *this](int64_t i) {
      const T pushed = h.push * x[i];
      const T v = trace[i] = h.beta * trace[i] + h.damping * pushed;
      x[i] = h.pace * (h.nesterov != 0 ? h.beta * v + pushed : v);
    });
  }
};

}  // namespace jk
