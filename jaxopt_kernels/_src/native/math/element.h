// What a rule's arithmetic is given for one element. A rule mirrors its Python class: Advance gives
// the slots their new values, and Change says, from those, how far the parameter moves.
#pragma once

#include "portable.h"

namespace jk {

template <typename T>
struct Element {
  T g;      // The gradient, clipped.
  T decay;  // wd·p.
  T lr;     // The leaf's rate, times its trust ratio if it has one.
};

// Where eps is 0, 0/0 is 0.
template <typename T>
JK_PORTABLE T DivideOrZero(T numerator, T denominator) {
  const T quotient = numerator / denominator;
  return denominator == 0 ? 0 : quotient;
}

}  // namespace jk
