// RMSProp. The slots are s, then the mean gradient and the velocity where they are used.
#pragma once

#include <cmath>

#include "momentum.h"

namespace jk {

// g / √(s + eps), or g / (√s + eps): one of the two eps is 0. Adagrad divides this way too.
template <typename T>
struct RootScaling {
  T eps_inside, eps_outside;

  template <typename Numbers>
  explicit RootScaling(Numbers& given)
      : eps_inside(given.Number("eps_inside")), eps_outside(given.Number("eps_outside")) {}

  JK_PORTABLE T Scaled(T g, T s) const {
    return DivideOrZero(g, std::sqrt(s + eps_inside) + eps_outside);
  }
};

template <typename T, bool kCentered, bool kHasVelocity>
struct RmsProp : Rule {
  static constexpr const char* kKernels[1] = {"jk_rmsprop"};
  static constexpr int kSlots = 1 + kCentered + kHasVelocity, kSquaresSlot = 0;
  static constexpr bool kDecayEntersSlots = true;
  T rho, one_minus_rho;
  RootScaling<T> root;
  Velocity<T> velocity;

  template <typename Numbers>
  explicit RmsProp(Numbers& given)
      : rho(given.Number("rho")),
        one_minus_rho(given.Number("one_minus_rho")),
        root(given),
        velocity(given) {}

  template <typename Options>
  static bool IsMeant(Options& given) {
    return bool(given.Option("centered")) == kCentered &&
           bool(given.Option("has_velocity")) == kHasVelocity;
  }

  JK_PORTABLE void Advance(Element<T> e, T* slots) const {
    const T g = e.g + e.decay;
    T &s = slots[0], &v = slots[kSlots - 1];
    if constexpr (kCentered) {
      T& mean = slots[1];
      s = rho * s + rho * one_minus_rho * ((g - mean) * (g - mean));
      mean = rho * mean + one_minus_rho * g;
    } else {
      s = rho * s + one_minus_rho * (g * g);
    }
    if constexpr (kHasVelocity) v = velocity.Advanced(e.lr, root.Scaled(g, s), v);
  }

  JK_PORTABLE T Change(Element<T> e, const T* slots) const {
    const T scaled = root.Scaled(e.g + e.decay, slots[0]);
    return kHasVelocity ? velocity.Change(e.lr, scaled, slots[kSlots - 1]) : -e.lr * scaled;
  }
};

}  // namespace jk
