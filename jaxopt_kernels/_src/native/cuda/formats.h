// What a loop knows of its leaves' formats when it is compiled, and a pack in one of them.
//
// A common storage has loops of its own, whose packs are 128 bits of its narrowest array. The
// general loops take any leaf, and ask for each pack which formats it has.
#pragma once

#include "../ffi/leaves.h"
#include "blocks.h"

namespace jk::cuda {

// Whether these arrays can be moved in packs of that width.
inline bool HoldsPacks(const Storage& x, int width) {
  return x.dtype != ffi::F64 && HoldsPacks(x.first, x.first_bytes, width) &&
         HoldsPacks(x.second, x.second_bytes, width);
}

template <typename T>
struct AnyFormats {
  using Number = T;
  static constexpr bool kIsGeneral = true, kMayHaveBlocks = std::is_same_v<T, float>;
  static constexpr int kWidth = std::is_same_v<T, float> ? kPackSize : 1;

  // Calls use(a value of the format), for a pack of V.
  template <Role kRole, int V, typename Use>
  static JK_DEVICE void WithFormat(const Storage& storage, const Use& use) {
    storage.WithFormat<T, kRole>([&](auto format) {
      if constexpr (V == 1 || sizeof(format.first) < sizeof(double)) use(format);
    });
  }

  template <typename Rule>
  static JK_DEVICE Storage::Kind KindOfSlot(const Storage& slot, int) {
    return slot.kind;
  }
};

// In place of a format, for slots.
struct InBlocks {
  uint8_t first;
};

// The gradient is float32 or `Gradient`, since micro-batches are summed in float32.
template <typename Param, typename Slot, typename Gradient = BFloat16>
struct KnownFormats {
  using Number = float;
  static constexpr bool kIsGeneral = false, kMayHaveBlocks = std::is_same_v<Slot, InBlocks>;
  static constexpr int kWidth = kPackBytes / std::min(sizeof(Slot::first), sizeof(Gradient));

  template <Role kRole, int V, typename Use>
  static JK_DEVICE void WithFormat(const Storage& storage, const Use& use) {
    if constexpr (kRole == kParam) {
      use(Param());
    } else if constexpr (kRole == kSlot) {
      if constexpr (!kMayHaveBlocks) use(Slot());
    } else if constexpr (std::is_same_v<Gradient, float>) {
      use(Plain<float>());
    } else {
      storage.dtype == ffi::F32 ? use(Plain<float>()) : use(Plain<Gradient>());
    }
  }

  template <typename Rule>
  static JK_PORTABLE Storage::Kind KindOfSlot(const Storage&, int k) {
    if (!kMayHaveBlocks) return Storage::kPlain;
    if (k == Rule::kSquaresSlot) return Storage::kSquares;
    return k + 1 == Rule::kSquaresSlot ? Storage::kDirections : Storage::kSigned;
  }

  static bool FitGradient(const Storage& grad) {
    return Is<Plain<float>, kGradient>(grad) || Is<Plain<Gradient>, kGradient>(grad);
  }

  template <typename Rule>
  static bool Fit(const LeafArrays& leaf) {
    for (int k = 0; k < Rule::kSlots; ++k) {
      const Storage& slot = leaf.slots[k];
      if (kMayHaveBlocks ? slot.kind != KindOfSlot<Rule>(slot, k) : !Is<Slot, kSlot>(slot)) {
        return false;
      }
    }
    return Is<Param, kParam>(leaf.param);
  }

 private:
  template <typename Format>
  struct Compare {  // nvcc lets no host's lambda through WithFormat.
    bool& is_same;
    template <typename Found>
    JK_PORTABLE void operator()(Found) const {
      is_same = std::is_same_v<Found, Format>;
    }
  };

  template <typename Format, Role kRole>
  static bool Is(const Storage& storage) {
    bool is_it = false;
    storage.WithFormat<float, kRole>(Compare<Format>{is_it});
    return is_it && !storage.IsInBlocks();
  }
};

using Float32 = KnownFormats<Plain<float>, Plain<float>, float>;
using NarrowGradients = KnownFormats<Plain<float>, Plain<float>>;
using Masters = KnownFormats<Master<BFloat16>, Plain<float>>;
using SixBytes = KnownFormats<Stochastic<BFloat16>, Stochastic<BFloat16>>;
using FiveBytes = KnownFormats<Split<int8_t>, InBlocks>;

// Whether the loop for these formats can walk a cover.
template <typename Formats, typename Cover>
bool Suits(const Cover& cover) {
  if constexpr (Formats::kIsGeneral) {
    return true;
  } else {
    return cover.template Suits<Formats>();
  }
}

// Calls use(Width). A general loop has a second copy, for what cannot be moved in packs.
template <typename Formats, typename Use>
JK_DEVICE void WithWidth(bool packs, const Use& use) {
  if constexpr (Formats::kIsGeneral && Formats::kWidth > 1) {
    if (!packs) return use(Width<1>());
  }
  use(Width<Formats::kWidth>());
}

// V elements in one of the formats of math/formats.h.
template <typename Formats, Role kRole, int V>
class StoredPack {
 public:
  using T = typename Formats::Number;

  JK_DEVICE StoredPack& Fetch(const Storage& storage, int64_t at) {
    Formats::template WithFormat<kRole, V>(storage, [&](auto x) {
      first_.template Fetch<decltype(x.first)>(storage.first, at);
      if constexpr (decltype(x)::kArrays > 1) {
        second_.template Fetch<decltype(x.second)>(storage.second, at);
      }
    });
    return *this;
  }

  JK_DEVICE Pack<T, V> Load(const Storage& storage) const {
    Pack<T, V> values{};
    Formats::template WithFormat<kRole, V>(storage, [&](auto x) {
      ForEachIndex<V>([&](int e) {
        x.first = first_.template Get<decltype(x.first)>(e);
        if constexpr (decltype(x)::kArrays > 1) {
          x.second = second_.template Get<decltype(x.second)>(e);
        }
        values[e] = T(x.Load());
      });
    });
    return values;
  }

  // Stores value(the format, e) as element e. `key` is that of the first element's noise.
  template <typename Value>
  static JK_DEVICE void Store(const Storage& storage, int64_t at, uint32_t key,
                              const Value& value) {
    Formats::template WithFormat<kRole, V>(storage, [&](auto format) {
      decltype(format) x[V];
      ForEachIndex<V>([&](int e) {
        x[e] = format.Store(value(format, e), Hash(key, e) * storage.noise_factor);
      });
      StorePack(storage.first, at, PackOf<V>([&](int e) { return x[e].first; }));
      if constexpr (decltype(format)::kArrays > 1) {
        StorePack(storage.second, at, PackOf<V>([&](int e) { return x[e].second; }));
      }
    });
  }

 private:
  Fetched<V> first_, second_;
};

template <typename Formats, int V, Role kRole = kGradient>
JK_DEVICE Pack<typename Formats::Number, V> LoadPack(const Storage& storage, int64_t at) {
  return StoredPack<Formats, kRole, V>().Fetch(storage, at).Load(storage);
}

}  // namespace jk::cuda
