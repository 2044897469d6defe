// The arrays of a parameter, a slot or a gradient, and which format of math/formats.h they are in.
#pragma once

#include "../math/formats.h"
#include "arrays.h"

namespace jk {

// A parameter's dtype follows the arithmetic's, and only it may have a master. A gradient is plain.
enum Role { kParam, kSlot, kGradient };

// No line of 8-bit blocks is shorter. See storage/blocks.py.
inline constexpr int64_t kShortestLine = 8;

struct Storage {
  // From kSquares on they are in blocks, and WithFormat does not list them.
  enum Kind : uint8_t { kPlain, kStochastic, kMaster, kSplit, kSquares, kSigned, kDirections };

  void *first = nullptr, *second = nullptr;  // A master, or each block's range.
  uint32_t noise_factor = 0;
  ffi::DataType dtype = ffi::F32;  // Of the first array.
  Kind kind = kPlain;
  uint8_t first_bytes = 0, second_bytes = 0;  // For each element.

  Storage() = default;

  // Given a factor for the noise, 16 bits are rounded stochastically.
  explicit Storage(const Floats& array, uint32_t noise_factor = 0)
      : first(array.data),
        noise_factor(noise_factor),
        dtype(array.dtype),
        kind(noise_factor && array.Is16Bit() ? kStochastic : kPlain),
        first_bytes(ffi::ByteWidth(array.dtype)) {}

  void AddMaster(const Floats& master) {
    second = master.data, second_bytes = ffi::ByteWidth(master.dtype);
    kind = master.dtype == ffi::F32 ? kMaster : kSplit;
  }

  JK_PORTABLE bool IsInBlocks() const { return kind >= kSquares; }

  JK_PORTABLE bool NeedsNoise() const {
    return kind == kStochastic || IsInBlocks() || (kind == kSplit && second_bytes == 1);
  }

  // Whether this is one array of T, so that what is loaded is what was stored.
  template <typename T>
  JK_PORTABLE bool IsJust() const {
    return dtype == kDtype<T>;
  }

  // Calls use(a value of the format), for arithmetic in T.
  template <typename T, Role kRole, typename Use>
  JK_PORTABLE void WithFormat(const Use& use) const {
    if constexpr (kRole == kParam && std::is_same_v<T, double>) {
      use(Plain<double>());
    } else {
      if (dtype == ffi::F32) return use(Plain<float>());
      if constexpr (kRole == kParam) {
        if (kind == kMaster) return With16Bits<Master>(use);
        if (kind == kSplit) return second_bytes == 1 ? use(Split<int8_t>()) : use(Split<int16_t>());
      } else {
        if (dtype == ffi::F64) return use(Plain<double>());
      }
      if constexpr (kRole != kGradient) {
        if (kind == kStochastic) return With16Bits<Stochastic>(use);
      }
      With16Bits<Plain>(use);
    }
  }

 private:
  template <template <typename> class Format, typename Use>
  JK_PORTABLE void With16Bits(const Use& use) const {
    dtype == ffi::BF16 ? use(Format<BFloat16>()) : use(Format<Float16>());
  }
};

// A shard is equally long runs of the whole leaf. Noise follows the index in the whole.
struct Runs {
  const uint32_t* starts = nullptr;  // Null if the leaf is whole.
  int64_t size = 0;

  // Modulo 2³².
  JK_PORTABLE uint32_t IndexInWhole(int64_t i) const {
    return static_cast<uint32_t>(starts ? starts[i / size] + i % size : i);
  }
};

}  // namespace jk
