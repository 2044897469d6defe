// A block of floats as 8-bit codes and one range, with the bits that storage/codes.py gives.
//
// Range finds a block's range from its extremes, and a format is made from that. Encode then
// gives an element's code, and Decode its value. A size is the bits of a magnitude.
#pragma once

#include "floats.h"

namespace jk {

inline constexpr int kBlockSize = 32;
// A float's bits grow by 1 << kEighth in an eighth of an octave.
inline constexpr int32_t kEighth = 20, kFinestShift = 15;
inline constexpr int32_t kTinySize = 27 << 23, kHugeSize = 247 << 23;
// The range of a block that has a NaN, or a size from kHugeSize up. Its codes must be made 0.
inline constexpr int32_t kSpoiled = 0x7FC0;

JK_PORTABLE int32_t SizeOf(float x) { return BitCast<int32_t>(x) & INT32_MAX; }

// Steps of 1 << shift along a float's bits, from a base.
struct Steps {
  uint32_t base, shift;

  JK_PORTABLE explicit Steps(uint32_t range)
      : base(range >> 4 << kEighth), shift((range & 7) + kFinestShift) {}

  // With the least shift at which that many steps reach `span` above the base.
  static JK_PORTABLE uint32_t Range(uint32_t top, uint32_t base, int32_t span, int32_t count) {
    uint32_t range = base >> 16;
    for (int finer = kFinestShift; finer < kEighth; ++finer) range += span > count << finer;
    return top < kHugeSize ? range : kSpoiled;
  }

  JK_PORTABLE uint32_t To(uint32_t size, uint32_t noise) const {
    return (size - base + (noise >> (32 - shift))) >> shift;
  }
  JK_PORTABLE float After(uint32_t steps) const { return BitCast<float>(base + (steps << shift)); }
};

// A square has no sign, unless it is a NaN. So its bits serve as its size.
struct Squares : Steps {
  using Code = uint8_t;
  using Steps::Steps;

  static JK_PORTABLE uint32_t Range(uint32_t top, uint32_t least) {
    const uint32_t base = std::max<int32_t>(least >> kEighth, (top >> kEighth) - 254);
    return Steps::Range(top, base << kEighth, top - (base << kEighth), 255);
  }
  JK_PORTABLE uint32_t Encode(float x, uint32_t noise) const {
    return To(std::max(BitCast<uint32_t>(x), base), noise);
  }
  JK_PORTABLE float Decode(uint32_t code) const { return After(code); }
};

struct Signed : Steps {
  using Code = int8_t;
  using Steps::Steps;

  static JK_PORTABLE int32_t Eighths(float x, int32_t top) {
    return std::max(SizeOf(x) >> kEighth, (top >> kEighth) - 120);
  }
  // From the sum of the Eighths of kBlockSize elements. A short block repeats its last.
  static JK_PORTABLE uint32_t Range(int32_t top, int32_t eighths) {
    const uint32_t base = uint32_t(std::max(eighths / kBlockSize + 8, kTinySize >> kEighth));
    return Steps::Range(top, base << kEighth, Lifted(top, base << kEighth) - (base << kEighth),
                        127);
  }
  JK_PORTABLE int32_t Encode(float x, uint32_t noise) const {
    const int32_t steps = To(Lifted(SizeOf(x), base), noise);
    return BitCast<int32_t>(x) < 0 ? -steps : steps;
  }
  JK_PORTABLE float Decode(int32_t code) const {
    const float size = After(code < 0 ? -code : code) - BitCast<float>(base);
    return code < 0 ? -size : size;
  }

 private:
  static JK_PORTABLE uint32_t Lifted(int32_t size, uint32_t base) {
    return BitCast<uint32_t>(BitCast<float>(size) + BitCast<float>(base));
  }
};

// Even steps of a mean gradient times InverseRoot of its square, as that is stored.
struct Directions {
  using Code = int8_t;
  static constexpr uint32_t kFraction = 16;
  uint32_t gain;  // A float's bits.

  JK_PORTABLE explicit Directions(int32_t range)
      : gain(uint32_t(range == kSpoiled ? kSpoiled : 0x8268 - std::max(range, kTinySize >> 16))
             << 16) {}

  static JK_PORTABLE float InverseRoot(float square) {
    return BitCast<float>(0x5F400000 - (BitCast<uint32_t>(square) >> 1));
  }
  static JK_PORTABLE uint32_t Range(int32_t top) {
    return top < kHugeSize ? (top + 0xFFFF) >> 16 : kSpoiled;
  }
  JK_PORTABLE int32_t Encode(float direction, uint32_t noise) const {
    const int32_t fine = direction * BitCast<float>(gain + (kFraction << 23));
    return int32_t(fine + (noise >> kFraction)) >> kFraction;
  }
  JK_PORTABLE float Decode(int32_t code, float square) const {
    return code / (InverseRoot(square) * BitCast<float>(gain));
  }
};

}  // namespace jk
