// Gives each listed row the idle steps that it has missed. See ffi/catch_up.h.
#include <array>

#include "../ffi/catch_up.h"
#include "rows.h"

namespace jk {
namespace {

using Products = std::array<double, kFactors * kFactors>;

template <typename T>
class Idle : public History<T> {
 public:
  using History<T>::Has, History<T>::horizon;

  explicit Idle(const IdleTables<T>& given)
      : History<T>(given.history), slot_count_(given.slot_count) {}

  void Apply(const T* passage, const Missed<T> missed, const Tile<T>& tile) const {
    if (Has(kIsAdam)) return ApplyAdam(ReadPassage<AdamIdling<T>>(passage, horizon), missed, tile);
    if (Has(kFades)) Fade(ReadPassage<Fading<T>>(passage, horizon), tile);
    if (!Has(kCoasts)) return;
    const auto idle = ReadPassage<Coasting<T>>(passage, horizon);
    ForEach(tile.size, [=, v = tile.slots[slot_count_ - 1]](int64_t i) {
      const T p = tile.Param(i), change = idle.Change(p, v[i]);
      v[i] = idle.Velocity(p, v[i]);
      tile.Move(i, missed.Settle(change));
    });
  }

  // Adds the products that the history holds for these elements today.
  void Measure(const T* passage, const Tile<T>& tile, T (&sums)[kFactors][kFactors][kLanes]) const {
    const auto idle = ReadPassage<AdamIdling<T>>(passage, horizon);
    ForEachLane(tile.size, [&, idle, eps = this->eps](int64_t i, int lane) {
      T z[kFactors];
      idle.Factors(tile.Param(i), tile.Slot(0, i), tile.Slot(1, i), eps, z);
#pragma GCC unroll 4
      for (int j = 0; j < kFactors; ++j) {
#pragma GCC unroll 4
        for (int k = j; k < kFactors; ++k) sums[j][k][lane] += z[j] * z[k];
      }
    });
  }

 private:
  void Fade(const Fading<T> idle, const Tile<T>& tile) const {
    T *s = tile.slots[0], *mean = tile.slots[1];
    if (slot_count_ - Has(kCoasts) < 2) {
      return ForEach(tile.size, [=](int64_t i) { s[i] = idle.Square(s[i], 0); });
    }
    ForEach(tile.size,
            [=](int64_t i) { s[i] = idle.Square(s[i], mean[i]), mean[i] = idle.Mean(mean[i]); });
  }

  void ApplyAdam(const AdamIdling<T> idle, const Missed<T> missed, const Tile<T>& tile) const {
    ForEach(tile.size, [=, m = tile.slots[0], v = tile.slots[1], eps = this->eps](int64_t i) {
      tile.Move(i, missed.Settle(idle.Apply(tile.Param(i), m[i], v[i], eps)));
    });
  }

  int slot_count_;
};

template <typename T>
void CatchUp(Call& call) {
  const IdleTables<T> given(call);
  if (call.Mismatched()) return;
  std::fill_n(given.products, given.leaves.size() * kFactors * kFactors, 0);
  if (given.skip) return;

  const Idle<T> idle(given);
  const bool measures = idle.Measures(), moves = idle.Moves();
  const GroupedTables grouped(call, given.AllTerms());
  std::vector<Products> found(measures ? grouped.chunks.size() : 0);
  grouped.ForEachChunk(call, [&](size_t task, const Chunk& chunk, const Groups& groups) {
    const Leaf<T>& leaf = given.leaves[chunk.leaf];
    TileWalk<T> measuring(call.max_isa, given, chunk.leaf, {true, true, false, false, true});
    TileWalk<T> moving(call.max_isa, given, chunk.leaf, {false, moves, false, moves, true});
    T sums[kFactors][kFactors][kLanes] = {};
    const int32_t now = idle.steps[0], stamp = idle.steps[1];
    int32_t* row_steps = given.row_steps[chunk.leaf];
    auto visit = [&](int64_t group, int64_t id) {
      const uint32_t last = std::exchange(row_steps[id], stamp);
      const bool is_behind = last != uint32_t(now);
      const Missed<T> missed(last, now, idle.horizon, is_behind && groups.HasTerm(group));
      const T* passage = idle.passages + chunk.leaf * idle.size + missed.place;
      if (measures) {
        measuring.OverRow(id, nullptr,
                          [&](const Tile<T>& tile) { idle.Measure(passage, tile, sums); });
      }
      if (!is_behind) return;
      moving.OverRow(id, nullptr, [&](const Tile<T>& tile) { idle.Apply(passage, missed, tile); });
    };
    ForEachListedRow(leaf, groups, chunk, visit, row_steps);
    for (int j = 0; measures && j < kFactors; ++j) {
      for (int k = 0; k < kFactors; ++k) {
        const T* lanes = sums[std::min(j, k)][std::max(j, k)];
        found[task][j * kFactors + k] = std::accumulate(lanes, lanes + kLanes, 0.0);
      }
    }
  });

  std::vector<Products> totals(given.leaves.size());
  for (size_t task = 0; task < found.size(); ++task) {
    Products& total = totals[grouped.chunks[task].leaf];
    for (size_t k = 0; k < total.size(); ++k) total[k] += found[task][k];
  }
  for (size_t i = 0; i < totals.size(); ++i) {
    std::copy(totals[i].begin(), totals[i].end(), given.products + i * totals[i].size());
  }
}

JK_EXPORT(jk_catch_up, ByPrecision<CatchUp<float>, CatchUp<double>>);

}  // namespace
}  // namespace jk
