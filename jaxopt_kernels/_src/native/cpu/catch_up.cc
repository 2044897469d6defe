// Gives each listed row the idle steps that it has missed. See ffi/catch_up.h.
#include "../ffi/catch_up.h"
#include "rows.h"

namespace jk {
namespace {

constexpr int kProducts = kFactors * kFactors;

template <typename T>
using LaneProducts = T[kFactors][kFactors][kLanes];

// Measuring adds the products that the history holds for these elements today. It shares its root
// and its quotient with moving, so a row that needs both takes one loop.
template <bool kMeasures, bool kMoves, typename T>
void IdleAdam(const History<T>& history, const T* passage, const Missed<T> missed,
              const Tile<T>& tile, LaneProducts<T>& sums) {
  const auto idle = ReadPassage<AdamIdling<T>>(passage, history.horizon);
  auto element = [&sums, idle, missed, tile, eps = history.eps](int64_t i, int lane) {
    T p = tile.Param(i), m = tile.Slot(0, i), v = tile.Slot(1, i), z[kFactors];
    idle.Factors(p, m, v, eps, z);
    const T change = missed.Settle(idle.Apply(p, m, v, eps));
    if constexpr (kMoves) tile.SetSlot(0, i, m), tile.SetSlot(1, i, v), tile.Move(i, change);
#pragma GCC unroll 4
    for (int j = 0; j < kMeasures * kFactors; ++j) {
#pragma GCC unroll 4
      for (int k = j; k < kFactors; ++k) sums[j][k][lane] += z[j] * z[k];
    }
  };
  kMeasures ? ForEachLane(tile.size, element)
            : ForEach(tile.size, [=](int64_t i) { element(i, 0); });
}

template <typename T>
void FadeAndCoast(const IdleTables<T>& given, const T* passage, const Missed<T> missed,
                  const Tile<T>& tile) {
  const History<T>& history = given.history;
  if (history.Has(kFades)) {
    const auto idle = ReadPassage<Fading<T>>(passage, history.horizon);
    T *s = tile.slots[0], *mean = tile.slots[1];
    if (given.slot_count - history.Has(kCoasts) < 2) {
      ForEach(tile.size, [=](int64_t i) { s[i] = idle.Square(s[i], 0); });
    } else {
      ForEach(tile.size,
              [=](int64_t i) { s[i] = idle.Square(s[i], mean[i]), mean[i] = idle.Mean(mean[i]); });
    }
  }
  if (!history.Has(kCoasts)) return;
  const auto idle = ReadPassage<Coasting<T>>(passage, history.horizon);
  ForEach(tile.size, [=, v = tile.slots[given.slot_count - 1]](int64_t i) {
    const T p = tile.Param(i), change = idle.Change(p, v[i]);
    v[i] = idle.Velocity(p, v[i]);
    tile.Move(i, missed.Settle(change));
  });
}

template <typename T>
void CatchUp(Call& call) {
  const IdleTables<T> given(call);
  if (call.Mismatched()) return;
  std::fill_n(given.products, given.leaves.size() * kProducts, 0);
  if (given.skip) return;

  const History<T> history = given.history;
  const bool measures = history.Measures(), moves = history.Moves();
  const GroupedTables grouped(call, given.AllTerms());
  std::vector<double> found(measures ? grouped.chunks.size() * kProducts : 0);
  grouped.ForEachChunk(call, [&](size_t task, const Chunk& chunk, const Groups& groups) {
    const Leaf<T>& leaf = given.leaves[chunk.leaf];
    TileWalk<T> measuring(call.max_isa, given, chunk.leaf, {true, true, false, false, true});
    TileWalk<T> moving(call.max_isa, given, chunk.leaf, {false, moves, false, moves, true});
    LaneProducts<T> sums = {};
    const int32_t now = history.steps[0], stamp = history.steps[1];
    int32_t* row_steps = given.row_steps[chunk.leaf];
    auto visit = [&](int64_t group, int64_t id) {
      const int32_t last = row_steps[id];
      if (last != stamp) row_steps[id] = stamp;  // Or its line would be written back for nothing.
      const bool is_behind = last != now;
      if (!is_behind && !measures) return;
      const Missed<T> missed(last, now, history.horizon, is_behind && groups.HasTerm(group));
      const T* passage = history.passages + chunk.leaf * history.size + missed.place;
      (is_behind ? moving : measuring).OverRow(id, nullptr, [&](const Tile<T>& tile) {
        if (!is_behind) return IdleAdam<true, false>(history, passage, missed, tile, sums);
        if (measures) return IdleAdam<true, true>(history, passage, missed, tile, sums);
        if (history.Has(kIsAdam))
          return IdleAdam<false, true>(history, passage, missed, tile, sums);
        FadeAndCoast(given, passage, missed, tile);
      });
    };
    ForEachListedRow(leaf, groups, chunk, visit, row_steps);
    for (int j = 0; measures && j < kFactors; ++j) {
      for (int k = 0; k < kFactors; ++k) {
        const T* lanes = sums[std::min(j, k)][std::max(j, k)];
        found[task * kProducts + j * kFactors + k] = std::accumulate(lanes, lanes + kLanes, 0.0);
      }
    }
  });

  std::vector<double> totals(given.leaves.size() * kProducts);
  for (size_t i = 0; i < found.size(); ++i) {
    totals[grouped.chunks[i / kProducts].leaf * kProducts + i % kProducts] += found[i];
  }
  std::copy(totals.begin(), totals.end(), given.products);
}

JK_EXPORT(jk_catch_up, ByPrecision<CatchUp<float>, CatchUp<double>>);

}  // namespace
}  // namespace jk
