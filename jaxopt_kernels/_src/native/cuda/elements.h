// Every element of a leaf, with its gradient. That is dense, or has ascending ids and their rows.
// Like a Listing, this is a cover: it says which elements a kernel visits.
#pragma once

#include "grid.h"

namespace jk::cuda {

struct Elements {
  static constexpr int64_t kLeastShare = kDenseShare;
  Storage values;
  int64_t count = 0;
  bool packs = false, is_sparse = false;
  const int32_t* ids = nullptr;
  int64_t id_count = 0, row_size = 0;

  Elements() = default;
  explicit Elements(const Floats& dense) : values(dense), count(dense.size), packs(Packs(values)) {}

  JK_PORTABLE int64_t size() const { return count; }

  // As Listing::ForEachPack.
  template <typename T, typename Visit>
  JK_DEVICE void ForEachPack(Share share, int thread, const Visit& visit) const {
    const Range near = is_sparse ? IdsWithin(share.Of(count)) : Range{0, 0};
    share.ForEachPack<T>(count, packs, thread, [&](auto width, int64_t at) {
      constexpr int V = decltype(width)::value;
      visit(width, at, [&] {
        if (!is_sparse) return LoadPack<T, V>(values, at);
        const int64_t row = at / row_size, place = LowerBound(ids, near, row);
        if (place >= near.end || ids[place] != row) return Pack<T, V>{};
        return LoadPack<T, V>(values, at + (place - row) * row_size);
      });
    });
  }

 private:
  JK_DEVICE Range IdsWithin(Range elements) const {
    return {LowerBound(ids, {0, id_count}, elements.begin / row_size),
            LowerBound(ids, {0, id_count}, CeilDivide(elements.end, row_size))};
  }
};

}  // namespace jk::cuda
