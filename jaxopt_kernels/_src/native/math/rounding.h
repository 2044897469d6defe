// Noise, and stochastic rounding to 16 bits, with the bits that storage/rounding.py gives.
#pragma once

#include <cmath>

#include "floats.h"

namespace jk {

JK_PORTABLE uint32_t Fold(uint32_t x) { return x ^ x >> 16; }

// The first half of MurmurHash3's finalizer.
JK_PORTABLE uint32_t Stir(uint32_t x) {
  x = Fold(x) * 0x85EBCA6B;
  return x ^ x >> 13;
}

JK_PORTABLE uint32_t Mix(uint32_t x) { return Fold(Stir(x) * 0xC2B2AE35); }
JK_PORTABLE uint32_t FoldIn(uint32_t key, uint32_t number) {
  return Mix(Mix(key + 0x9E3779B9) ^ number);
}

// An element has one hash. Times an array's factor, it is the noise for that array.
JK_PORTABLE uint32_t Hash(uint32_t key, uint32_t index) { return Stir(index ^ key); }

// The parameter is array 0, and the slots follow.
JK_PORTABLE constexpr uint32_t NoiseFactor(int array) {
  uint32_t factor = 1;
  for (int k = 0; k <= array; ++k) factor *= 0x915F77F5;
  return factor;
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
