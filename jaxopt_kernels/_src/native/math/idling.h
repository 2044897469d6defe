// What idle steps do to one element. A passage holds the numbers that optimizers/idling.py keeps
// for the steps that a row has missed, in that order.
#pragma once

#include <cmath>

#include "element.h"

namespace jk {

// Adding this changes no bit.
template <typename T>
T OrNegativeZero(T change) {
  return change == 0 ? -T(0) : change;
}

// Momentum, and RMSProp's velocity.
template <typename T>
struct Coasting {
  T change_by_p, change_by_v, v_by_p, v_by_v;

  T Change(T p, T v) const { return change_by_p * p + change_by_v * v; }
  T Velocity(T p, T v) const { return v_by_p * p + v_by_v * v; }
};

// RMSProp's averages.
template <typename T>
struct Fading {
  T kept;

  T Square(T s, T mean) const { return kept * s + kept * (1 - kept) * (mean * mean); }
  T Mean(T mean) const { return kept * mean; }
};

inline constexpr int kAdamParts = 3;

template <typename T>
struct AdamIdling {
  T change_by_p, change_by_part[kAdamParts], part_kept[kAdamParts];
  T m_kept, v_kept, debias1, debias2;

  // Adam's direction when the row fell idle, in parts that each fade at one rate.
  void Parts(T m, T v, T eps, T* parts) const {
    const T root = std::sqrt(v * debias2), inverse = DivideOrZero(T(1), root + eps);
    const T direction = m * debias1 * inverse, of_root = root * inverse, of_eps = eps * inverse;
    const T bend = 4 * of_root * of_eps;
    parts[0] = direction * (of_root - bend);
    parts[1] = direction * (2 * bend);
    parts[2] = direction * (of_eps - bend);
  }

  T Change(T p, const T* parts) const {
    T change = change_by_p * p;
    for (int k = 0; k < kAdamParts; ++k) change += change_by_part[k] * parts[k];
    return change;
  }
};

}  // namespace jk
