// Moves a few neighbouring elements of an array, 128 bits at a time if they have as many.
#pragma once

#include "device.h"

namespace jk::cuda {

inline constexpr int kPackBytes = 16;
// The elements in a pack, except in the dense loops of narrow formats, which take more.
inline constexpr int kPackSize = kPackBytes / sizeof(float);

template <typename T, int V>
struct alignas(sizeof(T) * V < kPackBytes ? sizeof(T) * V : kPackBytes) Pack {
  T x[V];

  JK_DEVICE T& operator[](int e) { return x[e]; }
  JK_DEVICE const T& operator[](int e) const { return x[e]; }
};

template <int V>
using Width = std::integral_constant<int, V>;

inline bool HoldsPacks(const void* array, int element_bytes, int width) {
  return IsAligned(array, std::clamp(element_bytes * width, 1, kPackBytes));
}

template <int V, typename Visit>
JK_DEVICE void ForEachIndex(const Visit& visit) {
  JK_UNROLL
  for (int e = 0; e < V; ++e) visit(e);
}

template <int V, typename Value>
JK_DEVICE auto PackOf(const Value& value) {
  Pack<decltype(value(0)), V> pack;
  ForEachIndex<V>([&](int e) { pack[e] = value(e); });
  return pack;
}

// The unsigned integer of that many bytes, or of four.
template <size_t kBytes>
using Word =
    std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

// Narrow elements cross as whole words. nvcc would not join them into one access.
template <typename Stored, int V>
using Words = Pack<Word<sizeof(Stored) * V>, (sizeof(Stored) * V + 3) / 4>;

template <typename Stored, int V>
JK_DEVICE void StorePack(void* array, int64_t at, const Pack<Stored, V>& x) {
  auto* place = reinterpret_cast<Words<Stored, V>*>(static_cast<Stored*>(array) + at);
  Words<Stored, V> words{};
  if constexpr (sizeof(Stored) >= 4) {
    words = BitCast<Words<Stored, V>>(x);
  } else {
    constexpr int kInWord = 4 / sizeof(Stored), kBits = 8 * sizeof(Stored);
    ForEachIndex<V>([&](int e) {
      words[e / kInWord] |= uint32_t{Word<sizeof(Stored)>(x[e])} << e % kInWord * kBits;
    });
  }
  if constexpr (sizeof(words) < kPackBytes) {
    *place = words;
  } else {
    ForEachIndex<sizeof(words) / kPackBytes>(
        [&](int k) { Store128Bits(place->x + 4 * k, words.x + 4 * k); });
  }
}

// V elements as they are stored, or zeros. A thread fetches all its arrays before it looks into
// any, so that their loads overlap even if their dtypes are known only at run time.
template <int V>
class Fetched {
 public:
  template <typename Stored>
  JK_DEVICE void Fetch(const void* array, int64_t at) {
    const void* place = static_cast<const Stored*>(array) + at;
    const auto words = *static_cast<const Words<Stored, V>*>(place);
    ForEachIndex<sizeof(words) / sizeof(words[0])>([&](int k) { words_[k] = words[k]; });
  }

  template <typename Stored>
  JK_DEVICE Stored Get(int e) const {
    if constexpr (sizeof(Stored) == 8) {
      return BitCast<Stored>(uint64_t{words_[1]} << 32 | words_[0]);
    } else if constexpr (sizeof(Stored) == 4) {
      return BitCast<Stored>(words_[e]);
    } else {
      constexpr int kInWord = 4 / sizeof(Stored), kBits = 8 * sizeof(Stored);
      return Stored(Word<sizeof(Stored)>(words_[e / kInWord] >> e % kInWord * kBits));
    }
  }

 private:
  uint32_t words_[V == 1 ? 2 : V] = {};  // float64 goes one element at a time.
};

}  // namespace jk::cuda
