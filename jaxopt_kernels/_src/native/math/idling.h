// What idle steps do to one element. A passage holds the numbers that tables/idling.py keeps
// for the steps that a row has missed, in that order.
#pragma once

#include <array>
#include <cmath>

#include "element.h"
#include "floats.h"

namespace jk {

// The numbers of one passage. In the history, each has a row of its own.
template <typename Numbers, typename T>
JK_PORTABLE Numbers ReadPassage(const T*& number, int64_t horizon) {
  std::array<T, sizeof(Numbers) / sizeof(T)> values;
  for (T& value : values) value = *number, number += horizon;
  return BitCast<Numbers>(values);
}

// What one row has missed. See `missed` in tables/idling.py.
template <typename T>
struct Missed {
  uint32_t place;  // Of its passage in the history.
  T soundness;     // NaN if the row is spoiled, and otherwise 1.

  JK_PORTABLE Missed(uint32_t last, uint32_t now, uint32_t horizon, bool has_gradient) {
    const bool is_lost = now - last >= horizon;
    place = (is_lost ? now + 1 : last) % horizon;
    soundness = is_lost || has_gradient ? T(NAN) : T(1);
  }

  // Adding -0 changes no bit.
  JK_PORTABLE T Settle(T change) const { return change == 0 ? -T(0) : change * soundness; }
};

// Momentum, and RMSProp's velocity.
template <typename T>
struct Coasting {
  T change_by_p, change_by_v, v_by_p, v_by_v;

  JK_PORTABLE T Change(T p, T v) const { return change_by_p * p + change_by_v * v; }
  JK_PORTABLE T Velocity(T p, T v) const { return v_by_p * p + v_by_v * v; }
};

// RMSProp's averages.
template <typename T>
struct Fading {
  T kept;

  JK_PORTABLE T Square(T s, T mean) const { return kept * s + kept * (1 - kept) * (mean * mean); }
  JK_PORTABLE T Mean(T mean) const { return kept * mean; }
};

inline constexpr int kAdamParts = 3;
inline constexpr int kFactors = 1 + kAdamParts;  // A trust ratio's: p, and each part.

template <typename T>
struct AdamIdling {
  T change_by_p, change_by_part[kAdamParts], part_kept[kAdamParts];
  T m_kept, v_kept, debias1, debias2;

  // Adam's direction when the row fell idle, in parts that each fade at one rate.
  JK_PORTABLE void Parts(T m, T v, T eps, T* parts) const {
    const T root = std::sqrt(v * debias2), inverse = DivideOrZero(T(1), root + eps);
    const T direction = m * debias1 * inverse, of_root = root * inverse, of_eps = eps * inverse;
    const T bend = 4 * of_root * of_eps;
    parts[0] = direction * (of_root - bend);
    parts[1] = direction * (2 * bend);
    parts[2] = direction * (of_eps - bend);
  }

  JK_PORTABLE T Change(T p, const T* parts) const {
    T change = change_by_p * p;
    for (int k = 0; k < kAdamParts; ++k) change += change_by_part[k] * parts[k];
    return change;
  }

  // Returns the parameter's change.
  JK_PORTABLE T Apply(T p, T& m, T& v, T eps) const {
    T parts[kAdamParts];
    Parts(m, v, eps, parts);
    m *= m_kept, v *= v_kept;
    return Change(p, parts);
  }

  JK_PORTABLE void Factors(T p, T m, T v, T eps, T* z) const {
    Parts(m, v, eps, z + 1);
    z[0] = p + Change(p, z + 1);
    for (int k = 0; k < kAdamParts; ++k) z[1 + k] *= part_kept[k];
  }
};

}  // namespace jk
