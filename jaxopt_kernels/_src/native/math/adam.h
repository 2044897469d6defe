// AdamW, and the trust ratio that makes it LAMB. The slots are m and v.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "element.h"

namespace jk {

template <typename T>
struct Adam : Rule {
  // One kernel, under two names for profiles: AdamW is LAMB in which no leaf has a ratio.
  static constexpr const char* kKernels[2] = {"jk_adamw", "jk_lamb"};
  static constexpr int kSlots = 2, kSquaresSlot = 1;
  static constexpr bool kDecayEntersSlots = false;
  T b1, one_minus_b1, b2, one_minus_b2, debias1, debias2, eps;

  template <typename Numbers>
  explicit Adam(Numbers& given)
      : b1(given.Number("b1")),
        one_minus_b1(given.Number("one_minus_b1")),
        b2(given.Number("b2")),
        one_minus_b2(given.Number("one_minus_b2")),
        debias1(given.Number("debias1")),
        debias2(given.Number("debias2")),
        eps(given.Number("eps")) {}

  JK_PORTABLE void Advance(Element<T> e, T* slots) const {
    slots[0] = b1 * slots[0] + one_minus_b1 * e.g;
    slots[1] = b2 * slots[1] + one_minus_b2 * (e.g * e.g);
  }

  JK_PORTABLE T Direction(Element<T> e, const T* slots) const {
    return DivideOrZero(slots[0] * debias1, std::sqrt(slots[1] * debias2) + eps) + e.decay;
  }

  JK_PORTABLE T Change(Element<T> e, const T* slots) const { return -e.lr * Direction(e, slots); }
};

template <typename T>
struct TrustRatio {
  T low, high;

  template <typename Numbers>
  explicit TrustRatio(Numbers& given)
      : low(given.OptionalNumber("min_ratio").value_or(0)),
        high(given.OptionalNumber("max_ratio").value_or(std::numeric_limits<T>::infinity())) {}

  // From the squared norms of the parameter and of its direction.
  JK_PORTABLE T Of(T pp, T uu) const {
    const T r = pp > 0 && uu > 0 ? std::sqrt(pp) / std::sqrt(uu) : 1;
    return std::min(std::max(r, low), high);
  }
};

}  // namespace jk
