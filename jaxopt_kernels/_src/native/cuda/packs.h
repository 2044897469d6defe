// Moves a few neighbouring elements of an array, in any format, with one instruction.
#pragma once

#include "../math/rounding.h"
#include "device.h"

namespace jk::cuda {

inline constexpr int kPackSize = 4;

template <typename T, int V>
struct alignas(sizeof(T) * V) Pack {
  T x[V];

  JK_DEVICE T& operator[](int e) { return x[e]; }
  JK_DEVICE const T& operator[](int e) const { return x[e]; }
};

template <int V>
struct Width {
  static constexpr int value = V;
};

template <int V, typename Visit>
JK_DEVICE void ForEachIndex(const Visit& visit) {
  JK_UNROLL
  for (int e = 0; e < V; ++e) visit(e);
}

// Elements as they are stored. A thread fetches all its arrays before it looks into any, so that
// their loads overlap although their formats are known only at run time.
template <int V>
struct Fetched {
  uint32_t words[V == 1 ? 2 : V];

  JK_DEVICE uint32_t Half(int e) const { return words[e / 2] >> e % 2 * 16 & 0xFFFF; }
};

struct Array {
  void* data = nullptr;
  ffi::DataType dtype = ffi::F32;

  Array() = default;
  explicit Array(const Floats& array) : data(array.data), dtype(array.dtype) {}
  template <typename T>
  JK_PORTABLE explicit Array(T* data) : data(data), dtype(kDtype<T>) {}

  JK_PORTABLE bool Is16Bit() const { return dtype == ffi::BF16 || dtype == ffi::F16; }
  // Otherwise it is moved one element at a time.
  bool Packs() const {
    return dtype != ffi::F64 && IsAligned(data, kPackSize * (Is16Bit() ? 2 : 4));
  }

  // Calls use(a value of the stored type).
  template <typename Use>
  JK_DEVICE void As16Bit(const Use& use) const {
    dtype == ffi::BF16 ? use(BFloat16()) : use(Float16());
  }

  template <int V>
  JK_DEVICE Fetched<V> Fetch(int64_t at) const {
    Fetched<V> fetched{};
    auto load = [&](auto words) {
      words = Place<decltype(words)>(at / V);
      ForEachIndex<sizeof(words) / sizeof(words[0])>([&](int k) { fetched.words[k] = words[k]; });
    };
    if (Is16Bit()) {
      load(std::conditional_t<V == 1, Pack<uint16_t, 1>, Pack<uint32_t, kPackSize / 2>>());
    } else if (V > 1 || dtype == ffi::F32) {
      load(Pack<uint32_t, V>());
    } else {
      load(Pack<uint32_t, 2>());
    }
    return fetched;
  }

  template <typename T, int V>
  JK_DEVICE Pack<T, V> Widened(const Fetched<V>& fetched) const {
    Pack<T, V> x;
    if (Is16Bit()) {
      As16Bit([&](auto type) {
        ForEachIndex<V>([&](int e) { x[e] = Widen(decltype(type)(fetched.Half(e))); });
      });
    } else if (V > 1 || dtype == ffi::F32) {
      ForEachIndex<V>([&](int e) { x[e] = BitCast<float>(fetched.words[e]); });
    } else {
      x[0] = static_cast<T>(BitCast<double>(uint64_t{fetched.words[1]} << 32 | fetched.words[0]));
    }
    return x;
  }

  template <typename T, int V>
  JK_DEVICE Pack<T, V> Load(int64_t at) const {
    return Widened<T>(Fetch<V>(at));
  }

  // Rounds to nearest.
  template <typename T, int V>
  JK_DEVICE void Store(int64_t at, const Pack<T, V>& x) const {
    if (Is16Bit()) {
      Store16<V>(at, [&](auto type, int e) { return RoundedBits<decltype(type)>(float(x[e])); });
    } else if (V > 1 || dtype == ffi::F32) {
      Pack<uint32_t, V> words;
      ForEachIndex<V>([&](int e) { words[e] = BitCast<uint32_t>(float(x[e])); });
      Place<decltype(words)>(at / V) = words;
    } else {
      const uint64_t bits = BitCast<uint64_t>(double(x[0]));
      Place<Pack<uint32_t, 2>>(at) = {uint32_t(bits), uint32_t(bits >> 32)};
    }
  }

  // Sets each element to bits(a value of the stored type, its index in the pack).
  template <int V, typename Bits>
  JK_DEVICE void Store16(int64_t at, const Bits& bits) const {
    As16Bit([&](auto type) {
      Pack<uint16_t, V> halves;
      ForEachIndex<V>([&](int e) { halves[e] = static_cast<uint16_t>(bits(type, e)); });
      Place<decltype(halves)>(at / V) = halves;
    });
  }

  // Each element as it would be stored in this 16-bit format.
  template <typename T, int V>
  JK_DEVICE Pack<T, V> Rounded(Pack<T, V> x) const {
    As16Bit([&](auto type) {
      ForEachIndex<V>([&](int e) { x[e] = Widen(Narrow<decltype(type)>(float(x[e]))); });
    });
    return x;
  }

 private:
  template <typename Words>
  JK_DEVICE Words& Place(int64_t index) const {
    return static_cast<Words*>(data)[index];
  }
};

// Calls use(Width). Only float32 arithmetic is worth a second copy of each loop.
template <typename T, typename Use>
JK_DEVICE void WithWidth(bool packs, const Use& use) {
  if constexpr (std::is_same_v<T, float>) {
    if (packs) return use(Width<kPackSize>());
  }
  use(Width<1>());
}

}  // namespace jk::cuda
