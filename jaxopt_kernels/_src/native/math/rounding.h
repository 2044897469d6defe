// Stochastic rounding to 16 bits, with the bits that storage/rounding.py gives.
#pragma once

#include <cmath>

#include "floats.h"

namespace jk {

JK_PORTABLE uint32_t Fold(uint32_t x) { return x ^ x >> 16; }

JK_PORTABLE uint32_t Scramble(uint32_t x) {
  x *= 0x85EBCA6B;
  return (x ^ x >> 13) * 0xC2B2AE35;
}

JK_PORTABLE uint32_t Mix(uint32_t x) { return Fold(Scramble(Fold(x))); }
JK_PORTABLE uint32_t FoldIn(uint32_t key, uint32_t number) {
  return Mix(Mix(key + 0x9E3779B9) ^ number);
}

// Its high 16 bits are those of Mix(Mix(index ^ key) + key), which the last fold does not change.
// The first fold is taken apart, so that a leaf's arrays share the index's.
JK_PORTABLE uint32_t Noise(uint32_t key, uint32_t index) {
  return Scramble(Fold(Fold(Scramble(Fold(index) ^ Fold(key))) + key));
}

// The 16 bits of one of x's two neighbours, chosen so that the mean is x.
template <typename Stored>
JK_PORTABLE uint32_t StochasticBits(float x, uint32_t noise) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    return x != x ? 0x7FC0 : (BitCast<uint32_t>(x) + (noise >> 16)) >> 16;
  }
  // Subnormals have the spacing of the smallest normal numbers, so they are rounded up there.
  const float size = std::abs(x), lift = size < 0x1p-14f ? 0x1p-14f : 0;
  const uint32_t bits = BitCast<uint32_t>(size + lift) + (noise >> (32 - kHalfShift));
  const float rounded = BitCast<float>(bits >> kHalfShift << kHalfShift) - lift;
  return RoundedBits<Stored>(x != x ? x : std::copysign(rounded, x));
}

}  // namespace jk
