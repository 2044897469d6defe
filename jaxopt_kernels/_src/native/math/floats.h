// The floating-point formats that arrays are stored in, with conversions that vectorise.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "portable.h"

namespace jk {

template <typename To, typename From>
JK_PORTABLE To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

inline constexpr uint32_t kSignBit = 1u << 31, kInfinityBits = 0xFFu << 23;
// float16 has 13 fewer fraction bits than float32, and its exponent's bias is smaller by 112.
inline constexpr uint32_t kHalfShift = 13, kHalfBias = 112u << 23;

JK_PORTABLE float Widen(float x) { return x; }
JK_PORTABLE double Widen(double x) { return x; }
JK_PORTABLE float Widen(BFloat16 x) { return BitCast<float>(static_cast<uint32_t>(x) << 16); }

JK_PORTABLE float Widen(Float16 x) {
  const uint32_t bits = static_cast<uint32_t>(x), size = bits & 0x7FFF;
  const uint32_t normal = (size << kHalfShift) + (size >= 0x7C00 ? 2 * kHalfBias : kHalfBias);
  const uint32_t subnormal = BitCast<uint32_t>(static_cast<int32_t>(size) * 0x1p-24f);
  return BitCast<float>((size < 0x400 ? subnormal : normal) | (bits << 16 & kSignBit));
}

// Drops the low `count` bits, rounding to nearest and ties to even.
JK_PORTABLE uint32_t RoundOff(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

// The 16 bits that x is stored as.
template <typename Stored>
JK_PORTABLE uint32_t RoundedBits(float x) {
  const uint32_t bits = BitCast<uint32_t>(x), size = bits & ~kSignBit;
  if constexpr (std::is_same_v<Stored, BFloat16>) return x != x ? 0x7FC0 : RoundOff(bits, 16);
  const uint32_t normal = std::min(RoundOff(size - kHalfBias, kHalfShift), 0x7C00u);
  // Numbers just above 0.5 have the spacing of float16's subnormals, so adding it rounds.
  const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(size) + 0.5f) & 0x7FF;
  const uint32_t number = size < kHalfBias + (1u << 23) ? subnormal : normal;
  return (size > kInfinityBits ? 0x7E00 : number) | (bits & kSignBit) >> 16;
}

template <typename Stored, typename T>
JK_PORTABLE Stored Narrow(T x) {
  if constexpr (std::is_floating_point_v<Stored>)
    return x;
  else
    return Stored(RoundedBits<Stored>(x));
}

}  // namespace jk
