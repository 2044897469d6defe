// How a parameter or a slot is kept, with the bits that storage/formats.py gives.
//
// A format is what one element has in its one or two arrays, `first` and `second`. Load gives the
// value, and Store keeps a new one. Moved is the value to store for a parameter that changes.
// ffi/storage.h lists the formats, and cpu/storage.cc and cuda/formats.h apply them. Those that
// need a whole block of elements are in codes.h.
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

// A bfloat16 parameter beside the next 8 or 16 bits of a float32.
template <typename Rest>
struct Split {
  static constexpr int kArrays = 2, kDropped = 16 - 8 * sizeof(Rest);
  BFloat16 first;
  Rest second;

  JK_PORTABLE float Load() const { return Joined(uint32_t(first) << 16, second); }
  static JK_PORTABLE Split Store(float value, uint32_t noise) {
    const uint32_t bits = Rounded(value, noise);
    return {BFloat16(Nearest(bits) >> 16), Rest(bits >> kDropped)};
  }

  // These three work on a float's bits.
  static JK_PORTABLE float Joined(uint32_t high, int32_t rest) {
    const float weight = BitCast<float>(high);
    const bool is_zero_or_infinite = weight + weight == weight;
    return BitCast<float>(high + (is_zero_or_infinite ? 0 : uint32_t(rest) << kDropped));
  }
  static JK_PORTABLE uint32_t Rounded(float value, uint32_t noise) {
    return PlainNan(value) + (noise >> 16 >> (16 - kDropped));
  }
  static JK_PORTABLE uint32_t Nearest(uint32_t bits) { return bits + 0x8000; }

  static JK_PORTABLE float Moved(float p, float change) { return p + change; }
};

}  // namespace jk
