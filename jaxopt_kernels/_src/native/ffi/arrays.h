// Buffers whose floating-point format is known only when a kernel runs.
#pragma once

#include "../math/floats.h"
#include "xla/ffi/api/ffi.h"

namespace jk {

namespace ffi = xla::ffi;

inline bool IsAligned(const void* data, size_t bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

// An array in one of the four formats.
struct Floats {
  void* data = nullptr;
  ffi::DataType dtype = ffi::F32;
  int64_t size = 0;

  bool Is16Bit() const { return dtype == ffi::BF16 || dtype == ffi::F16; }
  int64_t ElementBytes() const { return Is16Bit() ? 2 : dtype == ffi::F64 ? 8 : 4; }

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
inline constexpr ffi::DataType kDtype = std::is_same_v<T, double>     ? ffi::F64
                                        : std::is_same_v<T, float>    ? ffi::F32
                                        : std::is_same_v<T, bool>     ? ffi::PRED
                                        : std::is_same_v<T, uint32_t> ? ffi::U32
                                                                      : ffi::S32;

}  // namespace jk
