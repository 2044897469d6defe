// How a parameter or a slot is kept, with the bits that storage/formats.py gives.
//
// A format is what one element has in its one or two arrays, `first` and `second`. Load gives the
// value, and Store keeps a new one. Moved is the value to store for a parameter that changes.
// ffi/storage.h lists the formats, and cpu/storage.cc and cuda/storage.h apply them.
#pragma once

#include "rounding.h"

namespace jk {

// Rounded to nearest, if at all.
template <typename Stored>
struct Plain {
  static constexpr int kArrays = 1;
  Stored first;

  JK_PORTABLE auto Load() const { return Widen(first); }

  template <typename T>
  static JK_PORTABLE Plain Store(T value, uint32_t /*noise*/ = 0) {
    return {Narrow<Stored>(value)};
  }

  // The change is rounded first, as an update in the parameter's dtype would be.
  template <typename T>
  static JK_PORTABLE T Moved(T p, T change) {
    return p + Store(change).Load();
  }
};

// 16 bits alone, rounded so that the mean is the value.
template <typename Stored>
struct Stochastic {
  static constexpr int kArrays = 1;
  Stored first;

  JK_PORTABLE float Load() const { return Widen(first); }
  static JK_PORTABLE Stochastic Store(float value, uint32_t noise) {
    return {Stored(StochasticBits<Stored>(value, noise))};
  }
  static JK_PORTABLE float Moved(float p, float change) { return p + change; }
};

// A 16-bit parameter beside its float32 master.
template <typename Stored>
struct Master {
  static constexpr int kArrays = 2;
  Stored first;
  float second;

  // 0 where the master still casts to the parameter. Elsewhere the parameter was edited, and holds.
  JK_PORTABLE uint32_t Edits() const { return RoundedBits<Stored>(second) ^ uint32_t(first); }

  JK_PORTABLE float Load() const {
    const float given = Widen(first);
    return Edits() ? given : second;
  }
  static JK_PORTABLE Master Store(float value, uint32_t /*noise*/ = 0) {
    return {Narrow<Stored>(value), value};
  }
  static JK_PORTABLE float Moved(float p, float change) { return p + change; }
};

}  // namespace jk
