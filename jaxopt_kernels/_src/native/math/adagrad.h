// Adagrad. The slot is the sum of squares.
#pragma once

#include "rmsprop.h"

namespace jk {

template <typename T>
struct Adagrad : Rule {
  static constexpr const char* kKernels[1] = {"jk_adagrad"};
  static constexpr int kSlots = 1, kSquaresSlot = 0;
  static constexpr bool kDecayEntersSlots = true;
  RootScaling<T> root;

  template <typename Numbers>
  explicit Adagrad(Numbers& given) : root(given) {}

  JK_PORTABLE T Square(Element<T> e) const { return (e.g + e.decay) * (e.g + e.decay); }
  JK_PORTABLE void Advance(Element<T> e, T* s) const { *s += Square(e); }
  JK_PORTABLE T Change(Element<T> e, const T* s) const {
    return -e.lr * root.Scaled(e.g + e.decay, *s);
  }
  // A row's elements share their scale, root.Scaled(1, s).
  JK_PORTABLE T ChangeInRow(Element<T> e, T scale) const {
    return -e.lr * ((e.g + e.decay) * scale);
  }
};

}  // namespace jk
