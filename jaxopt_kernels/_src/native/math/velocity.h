// The momentum rule, which RMSProp applies too.
#pragma once

namespace jk {

// The learning rate is in `push` or in `pace`; the other is 1.
template <typename T>
struct Velocity {
  T beta, push, damping, nesterov, pace;

  // Advances the velocity, and returns the parameter's change.
  T Advance(T& v, T g) const {
    const T pushed = push * g, next = beta * v + damping * pushed, ahead = beta * next + pushed;
    v = next;
    return pace * (nesterov != 0 ? ahead : next);
  }
};

}  // namespace jk
