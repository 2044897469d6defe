// What a rule is, and what its arithmetic is given for one element.
#pragma once

#include "portable.h"

namespace jk {

inline constexpr int kMaxSlots = 3;

template <typename T>
struct Element {
  T g;      // The gradient, clipped.
  T decay;  // wd·p.
  T lr;     // The leaf's rate, times its trust ratio if it has one.
};

// A rule mirrors its Python class, and is listed in ffi/rules.h. Its members are numbers of type T,
// which its constructor takes by name. It has
//   kKernels            "jk_" and the name of each Python rule that it serves.
//   kSlots              At most kMaxSlots.
//   kDecayEntersSlots   Whether Advance reads an element's decay.
//   Advance             Gives the slots their new values.
//   Change              Says, from those, how far the parameter moves.
struct Rule {
  // Which slot 8-bit state keeps as squares. It lets CUDA compile a loop for the rule's formats.
  static constexpr int kSquaresSlot = -1;

  // A rule with several forms says whether a call's options ask for this one.
  template <typename Options>
  static bool IsMeant(Options&) {
    return true;
  }
};

// Where eps is 0, 0/0 is 0.
template <typename T>
JK_PORTABLE T DivideOrZero(T numerator, T denominator) {
  const T quotient = numerator / denominator;
  return denominator == 0 ? 0 : quotient;
}

}  // namespace jk
