// The floating-point formats that arrays are stored in, with conversions that vectorise.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "xla/ffi/api/ffi.h"

namespace jk {

namespace ffi = xla::ffi;

template <typename To, typename From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

inline constexpr uint32_t kSignBit = 1u << 31, kInfinityBits = 0xFFu << 23;
// float16 has 13 fewer fraction bits than float32, and its exponent's bias is smaller by 112.
inline constexpr uint32_t kHalfShift = 13, kHalfBias = 112u << 23;

inline float Widen(float x) { return x; }
inline double Widen(double x) { return x; }
inline float Widen(BFloat16 x) { return BitCast<float>(static_cast<uint32_t>(x) << 16); }

inline float Widen(Float16 x) {
  const uint32_t bits = static_cast<uint32_t>(x), size = bits & 0x7FFF;
  const uint32_t normal = (size << kHalfShift) + (size >= 0x7C00 ? 2 * kHalfBias : kHalfBias);
  const uint32_t subnormal = BitCast<uint32_t>(static_cast<int32_t>(size) * 0x1p-24f);
  return BitCast<float>((size < 0x400 ? subnormal : normal) | (bits << 16 & kSignBit));
}

// Drops the low `count` bits, rounding to nearest and ties to even.
inline uint32_t RoundOff(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

// The 16 bits that x is stored as.
template <typename Stored>
uint32_t RoundedBits(float x) {
  const uint32_t bits = BitCast<uint32_t>(x), size = bits & ~kSignBit;
  if constexpr (std::is_same_v<Stored, BFloat16>) return x != x ? 0x7FC0 : RoundOff(bits, 16);
  const uint32_t normal = std::min(RoundOff(size - kHalfBias, kHalfShift), 0x7C00u);
  // Numbers just above 0.5 have the spacing of float16's subnormals, so adding it rounds.
  const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(size) + 0.5f) & 0x7FF;
  const uint32_t number = size < kHalfBias + (1u << 23) ? subnormal : normal;
  return (size > kInfinityBits ? 0x7E00 : number) | (bits & kSignBit) >> 16;
}

template <typename Stored, typename T>
Stored Narrow(T x) {
  if constexpr (std::is_floating_point_v<Stored>)
    return x;
  else
    return Stored(RoundedBits<Stored>(x));
}

// An array in one of the four formats.
struct Floats {
  void* data = nullptr;
  ffi::DataType dtype = ffi::F32;
  int64_t size = 0;

  bool Is16Bit() const { return dtype == ffi::BF16 || dtype == ffi::F16; }

  // Each calls use(pointer) with a pointer of the stored type.
  template <typename Use>
  void As16Bit(const Use& use) const {
    dtype == ffi::BF16 ? use(static_cast<BFloat16*>(data)) : use(static_cast<Float16*>(data));
  }

  template <typename Use>
  void AsUpTo32Bit(const Use& use) const {
    Is16Bit() ? As16Bit(use) : use(static_cast<float*>(data));
  }

  template <typename Use>
  void AsStored(const Use& use) const {
    dtype == ffi::F64 ? use(static_cast<double*>(data)) : AsUpTo32Bit(use);
  }
};

template <typename Pointer>
using Pointee = std::remove_pointer_t<Pointer>;

template <typename T>
inline constexpr ffi::DataType kDtype = std::is_same_v<T, double>  ? ffi::F64
                                        : std::is_same_v<T, float> ? ffi::F32
                                        : std::is_same_v<T, bool>  ? ffi::PRED
                                                                   : ffi::S32;

}  // namespace jk
