// Every element of a leaf, with its gradient. That is dense, or has ascending ids and their rows.
// Like a Listing, this is a cover: it says which elements a kernel visits.
#pragma once

#include "formats.h"
#include "grid.h"

namespace jk::cuda {

struct Elements {
  Storage values;
  Lines lines;
  int64_t count = 0, id_count = 0, row_size = 0;
  const int32_t* ids = nullptr;
  bool packs = false, is_sparse = false;

  Elements() = default;
  explicit Elements(const Floats& dense)
      : values(dense), count(dense.size), packs(HoldsPacks(values, kPackSize)) {}

  // For a leaf that is in these lines, and that holds packs or not.
  void Adapt(Lines given, bool leaf_packs) { lines = given, packs &= leaf_packs; }
  int Blocks() const { return BlocksFor(count, kDenseShare); }

  // Whether the loop of these known formats can walk it.
  template <typename Formats>
  bool Suits() const {
    return !is_sparse && lines.AreWhole() && count % Formats::kWidth == 0 &&
           Formats::FitGradient(values) && HoldsPacks(values, Formats::kWidth);
  }

  // Calls visit(Width, Place, function that gives the gradient there, whether its row has a term)
  // for each pack of this block that falls to the thread.
  template <typename Formats, int kUnroll = 1, typename Visit>
  JK_DEVICE void ForEachPack(Share share, int thread, const Visit& visit) const {
    constexpr int V = Formats::kWidth;
    if constexpr (Formats::kIsGeneral) {
      Range left = share.Of(lines.Padded(count), V * kThreads);
      if constexpr (V > 1) {
        const int64_t packed = packs ? left.end - (left.end - left.begin) % V : left.begin;
        InGeneral<Formats, V>({left.begin, packed}, thread, visit);
        left.begin = packed;
      }
      InGeneral<Formats, 1>(left, thread, visit);
    } else {
      const Range all = share.Of(count, V * kThreads);
      JK_UNROLL_BY(kUnroll)
      for (int64_t at = all.begin + V * thread; at < all.end; at += V * kThreads) {
        visit(Width<V>(), Place{at, at}, [&] { return LoadPack<Formats, V>(values, at); }, true);
      }
    }
  }

 private:
  template <typename Formats, int V, typename Visit>
  JK_DEVICE void InGeneral(Range padded, int thread, const Visit& visit) const {
    const Range near = is_sparse && padded.begin < padded.end ? IdsWithin(padded) : Range{0, 0};
    JK_UNROLL_BY(1)
    for (int64_t i = padded.begin + V * thread; i < padded.end; i += V * kThreads) {
      const Place place = lines.Locate(i);
      auto gradient = [&] {
        int64_t at = place.at;
        if (is_sparse) {
          const int64_t row = at / row_size, found = LowerBound(ids, near, row);
          if (found >= near.end || ids[found] != row) return Pack<typename Formats::Number, V>{};
          at += (found - row) * row_size;
        }
        return LoadPack<Formats, V>(values, at);
      };
      if (place.block_length) visit(Width<V>(), place, gradient, true);
    }
  }

  JK_DEVICE Range IdsWithin(Range padded) const {
    const int64_t row = lines.Padded(row_size);
    return {LowerBound(ids, {0, id_count}, padded.begin / row),
            LowerBound(ids, {0, id_count}, CeilDivide(padded.end, row))};
  }
};

}  // namespace jk::cuda
