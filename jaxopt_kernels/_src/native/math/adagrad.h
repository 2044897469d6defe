// Adagrad by element. The slot is the sum of squares.
#pragma once

#include "rmsprop.h"

namespace jk {

template <typename T>
struct Adagrad {
  static constexpr int kSlots = 1;
  static constexpr bool kDecayEntersSlots = true;
  RootScaling<T> root;

  template <typename Numbers>
  explicit Adagrad(Numbers& given) : root(given) {}

  void Advance(Element<T> e, T* s) const { *s += (e.g + e.decay) * (e.g + e.decay); }
  T Change(Element<T> e, const T* s) const { return -e.lr * root.Scaled(e.g + e.decay, *s); }
};

}  // namespace jk
