// Moves a few neighbouring elements of an array, in any format, with one instruction.
#pragma once

#include "../ffi/storage.h"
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

template <typename Stored, int V>
JK_DEVICE void StorePack(void* array, int64_t at, const Pack<Stored, V>& x) {
  static_cast<Pack<Stored, V>*>(array)[at / V] = x;
}

// Whether these arrays can be moved in packs. Otherwise they are moved one element at a time.
inline bool Packs(const Storage& x) {
  auto fits = [](void* array, size_t bytes) {
    return !array || IsAligned(array, kPackSize * bytes);
  };
  return x.dtype != ffi::F64 && fits(x.first, x.first_bytes) && fits(x.second, x.second_bytes);
}

// V elements as they are stored, or zeros. A thread fetches all its arrays before it looks into
// any, so that their loads overlap although their formats are known only at run time.
template <typename T, int V, Role kRole>
class StoredPack {
 public:
  JK_DEVICE StoredPack& Fetch(const Storage& storage, int64_t at) {
    WithFormat(storage, [&](auto x) {
      FetchWords<sizeof(x.first)>(storage.first, at, first_);
      if constexpr (decltype(x)::kArrays > 1)
        FetchWords<sizeof(x.second)>(storage.second, at, second_);
    });
    return *this;
  }

  JK_DEVICE Pack<T, V> Load(const Storage& storage) const {
    Pack<T, V> values{};
    WithFormat(storage, [&](auto x) {
      ForEachIndex<V>([&](int e) {
        x.first = Get<decltype(x.first)>(first_, e);
        if constexpr (decltype(x)::kArrays > 1) x.second = Get<decltype(x.second)>(second_, e);
        values[e] = T(x.Load());
      });
    });
    return values;
  }

  // Stores value(the format, e) as element e, with the noise of the leaf's elements from `element`
  // on. A format that has no use for noise makes none.
  template <typename Value>
  static JK_DEVICE void Store(const Storage& storage, int64_t at, uint32_t key, const Runs& runs,
                              int64_t element, const Value& value) {
    WithFormat(storage, [&](auto format) {
      const uint32_t index = runs.IndexInWhole(element);
      decltype(format) x[V];
      ForEachIndex<V>([&](int e) {
        x[e] = format.Store(value(format, e), Hash(key, index + e) * storage.noise_factor);
      });
      auto store = [&](void* array, const auto& part) {
        Pack<decltype(part(0)), V> pack;
        ForEachIndex<V>([&](int e) { pack[e] = part(e); });
        StorePack(array, at, pack);
      };
      store(storage.first, [&](int e) { return x[e].first; });
      if constexpr (decltype(format)::kArrays > 1)
        store(storage.second, [&](int e) { return x[e].second; });
    });
  }

  template <typename Use>
  static JK_DEVICE void WithFormat(const Storage& storage, const Use& use) {
    storage.WithFormat<T, kRole>([&](auto format) {
      if constexpr (V == 1 || sizeof(format.first) < sizeof(double)) use(format);  // See Packs.
    });
  }

 private:
  template <int kBytes>
  static JK_DEVICE void FetchWords(const void* array, int64_t at, uint32_t* words) {
    using Word = std::conditional_t<V * kBytes == 2, uint16_t, uint32_t>;
    constexpr int kWords = V * kBytes / sizeof(Word);
    const auto pack = static_cast<const Pack<Word, kWords>*>(array)[at / V];
    ForEachIndex<kWords>([&](int k) { words[k] = pack[k]; });
  }

  template <typename Stored>
  static JK_DEVICE Stored Get(const uint32_t* words, int e) {
    if constexpr (sizeof(Stored) == 2) {
      return Stored(words[e / 2] >> e % 2 * 16 & 0xFFFF);
    } else if constexpr (sizeof(Stored) == 4) {
      return BitCast<Stored>(words[e]);
    } else {
      return BitCast<Stored>(uint64_t{words[1]} << 32 | words[0]);
    }
  }

  uint32_t first_[V == 1 ? 2 : V] = {}, second_[V] = {};
};

template <typename T, int V, Role kRole = kGradient>
JK_DEVICE Pack<T, V> LoadPack(const Storage& storage, int64_t at) {
  return StoredPack<T, V, kRole>().Fetch(storage, at).Load(storage);
}

// Calls use(Width). Only float32 arithmetic is worth a second copy of each loop.
template <typename T, typename Use>
JK_DEVICE void WithWidth(bool packs, const Use& use) {
  if constexpr (std::is_same_v<T, float>) {
    if (packs) return use(Width<kPackSize>());
  }
  use(Width<1>());
}

}  // namespace jk::cuda
