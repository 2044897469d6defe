// Gradient descent with momentum.
#pragma once

#include "element.h"

namespace jk {

// The momentum rule, which RMSProp applies too.
template <typename T>
struct Velocity {
  T beta, damping, nesterov, lr_in_momentum;

  template <typename Numbers>
  explicit Velocity(Numbers& given)
      : beta(given.Number("beta")),
        damping(given.Number("damping")),
        nesterov(given.Number("nesterov")),
        lr_in_momentum(given.Number("lr_in_momentum")) {}

  // -lr if the flag is 1, and 1 if it is 0. Given a choice, GCC computes the rule for both.
  static JK_PORTABLE T Rate(T lr, T flag) { return -(lr * flag + (flag - 1)); }

  JK_PORTABLE T Push(T lr, T g) const { return Rate(lr, lr_in_momentum) * g; }
  JK_PORTABLE T Advanced(T lr, T g, T v) const { return beta * v + damping * Push(lr, g); }

  JK_PORTABLE T Change(T lr, T g, T v) const {
    const T ahead = beta * v + Push(lr, g);
    return Rate(lr, 1 - lr_in_momentum) * (nesterov != 0 ? ahead : v);
  }
};

template <typename T>
struct Momentum : Rule {
  static constexpr const char* kKernels[1] = {"jk_momentum"};
  static constexpr int kSlots = 1;
  static constexpr bool kDecayEntersSlots = true;
  T batch_size;
  Velocity<T> velocity;

  template <typename Numbers>
  explicit Momentum(Numbers& given) : batch_size(given.Number("batch_size")), velocity(given) {}

  JK_PORTABLE T Gradient(Element<T> e) const { return e.g / batch_size + e.decay; }
  JK_PORTABLE void Advance(Element<T> e, T* v) const {
    *v = velocity.Advanced(e.lr, Gradient(e), *v);
  }
  JK_PORTABLE T Change(Element<T> e, const T* v) const {
    return velocity.Change(e.lr, Gradient(e), *v);
  }
};

}  // namespace jk
