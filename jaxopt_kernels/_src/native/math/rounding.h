// Noise, and stochastic rounding to 16 bits, with the bits that storage/rounding.py gives.
#pragma once

#include <cmath>

#include "floats.h"

namespace jk {

JK_PORTABLE uint32_t Fold(uint32_t x) { return x ^ x >> 16; }

JK_PORTABLE uint32_t Mix(uint32_t x) {
  x = Fold(x) * 0x85EBCA6B;
  return Fold((x ^ x >> 13) * 0xC2B2AE35);
}

JK_PORTABLE uint32_t FoldIn(uint32_t key, uint32_t number) {
  return Mix(Mix(key + 0x9E3779B9) ^ number);
}

// The key under which elements are counted from this one.
JK_PORTABLE uint32_t KeyFrom(uint32_t key, uint32_t index) { return index * 0x9E3779B9 + key; }

// An element has one hash. Times an array's factor, it is the noise for that array.
JK_PORTABLE uint32_t Hash(uint32_t key, uint32_t index) { return Fold(KeyFrom(key, index)); }

// A generator's multiplier, to the power of 1 for the parameter, and of 2 to 4 for the slots.
JK_PORTABLE constexpr uint32_t NoiseFactor(int array) {
  constexpr uint32_t kOnce = 0x915F77F5, kTwice = kOnce * kOnce;
  return (array & 1 ? kTwice : kOnce) * (array & 2 ? kTwice : 1);
}

// x's bits, but for a NaN one that adding to its low half cannot turn into a number.
JK_PORTABLE uint32_t PlainNan(float x) {
  return BitCast<uint32_t>(x != x ? BitCast<float>(0x7FC00000) : x);
}

// The 16 bits of one of x's two neighbours, chosen so that the mean is x.
template <typename Stored>
JK_PORTABLE uint32_t StochasticBits(float x, uint32_t noise) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    return (PlainNan(x) + (noise >> 16)) >> 16;
  }
  // Subnormals have the spacing of the smallest normal numbers, so they are rounded up there.
  const float size = std::abs(x), lift = size < 0x1p-14f ? 0x1p-14f : 0;
  const uint32_t bits = BitCast<uint32_t>(size + lift) + (noise >> (32 - kHalfShift));
  const float rounded = BitCast<float>(bits >> kHalfShift << kHalfShift) - lift;
  return RoundedBits<Stored>(x != x ? x : std::copysign(rounded, x));
}

}  // namespace jk
