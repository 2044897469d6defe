// A block of floats as 8-bit codes and one range, with the bits that storage/codes.py gives.
//
// Range finds a block's range from its extremes, and Of makes the format from that. Encode then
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
  uint32_t base_and_shift;

  static JK_PORTABLE Steps Of(uint32_t range) {
    return {range >> 4 << kEighth | ((range & 7) + kFinestShift)};
  }
  JK_PORTABLE int32_t base() const { return base_and_shift >> kEighth << kEighth; }
  JK_PORTABLE uint32_t shift() const { return base_and_shift & 31; }

  // With the least shift at which that many steps reach `span` above the base.
  static JK_PORTABLE int32_t Range(int32_t top, int32_t base, int32_t span, int32_t count) {
    int32_t range = base >> 16;
    for (int finer = kFinestShift; finer < kEighth; ++finer) range += span > count << finer;
    return top < kHugeSize ? range : kSpoiled;
  }

  JK_PORTABLE uint32_t To(uint32_t size, uint32_t noise) const {
    return (size - base() + (noise >> (32 - shift()))) >> shift();
  }
  JK_PORTABLE float After(uint32_t steps) const {
    return BitCast<float>(base() + (steps << shift()));
  }
};

struct Squares : Steps {
  using Code = uint8_t;

  static JK_PORTABLE int32_t Range(int32_t top, int32_t least) {
    const int32_t base = std::max(least >> kEighth, (top >> kEighth) - 254) << kEighth;
    return Steps::Range(top, base, top - base, 255);
  }
  JK_PORTABLE Code Encode(float x, uint32_t noise) const {
    return To(std::max(SizeOf(x), base()), noise);
  }
  JK_PORTABLE float Decode(Code code) const { return After(code); }
};

struct Signed : Steps {
  using Code = int8_t;

  static JK_PORTABLE int32_t Eighths(int32_t size, int32_t top) {
    return std::max(size >> kEighth, (top >> kEighth) - 120);
  }
  // From the sum of all kBlockSize elements' Eighths.
  static JK_PORTABLE int32_t Range(int32_t top, int32_t eighths) {
    const int32_t base = uint32_t(std::max(eighths / kBlockSize + 8, kTinySize >> kEighth))
                         << kEighth;
    return Steps::Range(top, base, Lifted(top, base) - base, 127);
  }
  JK_PORTABLE Code Encode(float x, uint32_t noise) const {
    const uint32_t steps = To(Lifted(SizeOf(x), base()), noise);
    return BitCast<int32_t>(x) < 0 ? -steps : steps;
  }
  JK_PORTABLE float Decode(int32_t code) const {
    const float size = After(code < 0 ? -code : code) - BitCast<float>(base());
    return code < 0 ? -size : size;
  }

 private:
  static JK_PORTABLE uint32_t Lifted(int32_t size, int32_t base) {
    return BitCast<uint32_t>(BitCast<float>(size) + BitCast<float>(base));
  }
};

// Even steps of a mean gradient times InverseRoot of its square, as that is stored.
struct Directions {
  using Code = int8_t;
  static constexpr uint32_t kFraction = 16;
  float gain;

  static JK_PORTABLE Directions Of(int32_t range) {
    const uint32_t high = range == kSpoiled ? kSpoiled : 0x8268 - std::max(range, kTinySize >> 16);
    return {BitCast<float>(high << 16)};
  }
  static JK_PORTABLE float InverseRoot(float square) {
    return BitCast<float>(0x5F400000 - (SizeOf(square) >> 1));
  }
  static JK_PORTABLE int32_t Range(int32_t top) {
    return top < kHugeSize ? (top + 0xFFFF) >> 16 : kSpoiled;
  }
  JK_PORTABLE Code Encode(float direction, uint32_t noise) const {
    const float fine = direction * BitCast<float>(BitCast<uint32_t>(gain) + (kFraction << 23));
    return (uint32_t(int32_t(fine)) + (noise >> kFraction)) >> kFraction;
  }
  JK_PORTABLE float Decode(Code code, float square) const {
    return code / (InverseRoot(square) * gain);
  }
};

}  // namespace jk
