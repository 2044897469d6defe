// A table's terms in the order of their ids, and the sum of those that share one, without atomics.
//
// XLA has sorted all tables' ids together. The call's last two operands are the sorted keys, and
// the place that each came from. A table's keys are its ids plus its entry in the option
// `first_keys`, so it keeps its own stretch of both. The first position of a run of equal keys
// stands for that row. No value in them can lead outside a buffer.
#pragma once

#include <vector>

#include "../ffi/terms.h"
#include "call.h"
#include "grid.h"

namespace jk::cuda {

// An aligned tile of this many equal keys, and of its square, is summed in an earlier launch. So a
// row that every example uses is no long chain of additions.
inline constexpr int64_t kTile = 32;

struct Listing {
  static constexpr int64_t kLeastShare = kRowShare;
  Storage values;
  const uint32_t *keys = nullptr, *order = nullptr;  // Null without ids: a position is its row.
  const int32_t* sources = nullptr;
  const float* weights = nullptr;
  void *tiles = nullptr, *large_tiles = nullptr;
  int64_t row_size = 0, stride = 0, value_rows = 0;
  uint32_t first_key = 0, first_place = 0, num_rows = 0, positions = 0, count = 0;
  bool packs = false;

  JK_PORTABLE int64_t size() const { return positions * row_size; }

  // The row that this position stands for, or -1.
  JK_DEVICE int64_t Row(int64_t position) const {
    if (!keys) return position;
    const uint32_t key = keys[position], before = position ? keys[position - 1] : ~key;
    return key != before && IsRow(key) ? int64_t{key - first_key} : -1;
  }

  JK_DEVICE bool IsRow(uint32_t key) const { return key - first_key < num_rows; }

  // Ids that only list a row come after those of the terms.
  JK_DEVICE bool HasTerm(int64_t position) const {
    const uint32_t term = order ? order[position] - first_place : position;
    return term < count && (!sources || sources[term] >= 0);
  }

  // Some columns of that row's sum.
  template <typename T, int V>
  JK_DEVICE Pack<T, V> Sum(int64_t position, int64_t column) const {
    const Range run{position, keys ? EndOfRun(position) : position + 1};
    const Range small = TilesIn(run), large = TilesIn(small);
    Pack<T, V> sum{};
    JK_UNROLL_BY(1)
    for (int side = 0; side < 2; ++side) {
      AddTerms(sum, Beside(run, small, side), column);
      if (small.begin == small.end) return sum;
      AddTiles(sum, tiles, Beside(small, large, side), column);
    }
    AddTiles(sum, large_tiles, large, column);
    return sum;
  }

  // A few at a time, so that their loads overlap.
  template <typename T, int V>
  JK_DEVICE void AddTerms(Pack<T, V>& sum, Range range, int64_t column) const {
    constexpr int kAtOnce = V;
    JK_UNROLL_BY(1)
    for (int64_t first = range.begin; first < range.end; first += kAtOnce) {
      uint32_t terms[kAtOnce];
      int32_t rows[kAtOnce];
      float scales[kAtOnce];
      StoredPack<T, V, kGradient> fetched[kAtOnce];
      ForEachIndex<kAtOnce>([&](int k) {
        const int64_t position = first + k;
        terms[k] = position >= range.end ? count : order ? order[position] - first_place : position;
      });
      ForEachIndex<kAtOnce>([&](int k) {
        rows[k] = terms[k] >= count ? -1 : sources ? sources[terms[k]] : int32_t(terms[k]);
        scales[k] = weights && terms[k] < count ? weights[terms[k]] : 1;
      });
      auto is_read = [&](int k) { return rows[k] >= 0 && rows[k] < value_rows; };
      ForEachIndex<kAtOnce>([&](int k) {
        if (is_read(k)) fetched[k].Fetch(values, rows[k] * stride + column);
      });
      ForEachIndex<kAtOnce>([&](int k) {
        if (!is_read(k)) return;
        const Pack<T, V> x = fetched[k].Load(values);
        ForEachIndex<V>([&](int e) { sum[e] += T(scales[k]) * x[e]; });
      });
    }
  }

  template <typename T, int V>
  JK_DEVICE void AddTiles(Pack<T, V>& sum, const void* level, Range range, int64_t column) const {
    JK_UNROLL_BY(V)
    for (int64_t tile = range.begin; tile < range.end; ++tile) {
      const Pack<T, V> x = static_cast<const Pack<T, V>*>(level)[(tile * row_size + column) / V];
      ForEachIndex<V>([&](int e) { sum[e] += x[e]; });
    }
  }

  // Calls visit(Width, position, row, first column) for each pack of the listed rows that falls to
  // this thread.
  template <typename T, typename Visit>
  JK_DEVICE void ForEachPlace(Share share, int thread, const Visit& visit) const {
    share.ForEachPack<T>(size(), packs, thread, [&](auto width, int64_t i) {
      const int64_t position = i / row_size, row = Row(position);
      if (row >= 0) visit(width, position, row, i - position * row_size);
    });
  }

  // The same with visit(Width, first element in the table, function that gives the gradient there).
  template <typename T, typename Visit>
  JK_DEVICE void ForEachPack(Share share, int thread, const Visit& visit) const {
    ForEachPlace<T>(share, thread, [&](auto width, int64_t position, int64_t row, int64_t column) {
      visit(width, row * row_size + column,
            [&] { return Sum<T, decltype(width)::value>(position, column); });
    });
  }

 private:
  JK_DEVICE int64_t EndOfRun(int64_t last) const {
    const uint32_t key = keys[last];
    int64_t step = 1;
    auto reaches = [&] { return last + step < positions && keys[last + step] == key; };
    for (; reaches(); step *= 2) last += step;
    while (step /= 2) last += reaches() ? step : 0;
    return last + 1;
  }

  // The whole tiles in a range. If there are none, the result is {0, 0}.
  static JK_DEVICE Range TilesIn(Range range) {
    const Range whole{CeilDivide(range.begin, kTile), range.end / kTile};
    return whole.begin < whole.end ? whole : Range{0, 0};
  }

  // What is left of a range before its tiles, on side 0, or after them.
  static JK_DEVICE Range Beside(Range range, Range whole, int side) {
    if (whole.begin == whole.end) return {range.begin, side ? range.begin : range.end};
    return side ? Range{whole.end * kTile, range.end} : Range{range.begin, whole.begin * kTile};
  }
};

// Takes the sorted keys from the call.
std::vector<Listing> ListTables(Call& call, const std::vector<Terms>& tables);

// Takes scratch for the tiles, and sums them. Until then, Listing::Sum must not be called.
template <typename T>
void SumTiles(Call& call, std::vector<Listing>& listings);

}  // namespace jk::cuda
