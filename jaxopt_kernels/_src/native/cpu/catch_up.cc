// Gives each listed row the idle steps that it has missed. See engine/catching_up.py.
#include <array>

#include "../ffi/idle_form.h"
#include "rows.h"

namespace jk {
namespace {

using Products = std::array<double, kFactors * kFactors>;

template <typename T>
class Idle : public IdleForm<T> {
 public:
  using IdleForm<T>::IdleForm, IdleForm<T>::Has, IdleForm<T>::horizon;

  void Apply(const T* passage, const Missed<T> missed, const Tile<T>& tile) const {
    if (Has(kIsAdam)) return ApplyAdam(ReadPassage<AdamIdling<T>>(passage, horizon), missed, tile);
    if (Has(kFades)) Fade(ReadPassage<Fading<T>>(passage, horizon), tile);
    if (!Has(kCoasts)) return;
    const auto idle = ReadPassage<Coasting<T>>(passage, horizon);
    ForEach(tile.size, [=, v = tile.slots[this->slot_count - 1]](int64_t i) {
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
    if (this->slot_count - Has(kCoasts) < 2) {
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
};

}  // namespace

template <typename T>
void CatchUp(Call& call, const Step<T>& step, int slot_count) {
  const Idle<T> idle(call, step, slot_count);
  if (call.error().failure()) return;

  const bool measures = idle.Measures(), moves = idle.Moves();
  const GroupedTables grouped = GroupLeaves(call, step);
  std::vector<Products> found(measures ? grouped.chunks.size() : 0);
  grouped.ForEachChunk(call, [&](size_t task, const Chunk& chunk, const Groups& groups) {
    const Leaf<T>& leaf = step.leaves[chunk.leaf];
    TileWalk<T> measuring(call.max_isa, step, leaf, {true, true, false, false, true}, 1);
    TileWalk<T> moving(call.max_isa, step, leaf, {false, moves, false, moves, true}, 1);
    T sums[kFactors][kFactors][kLanes] = {};
    const int32_t now = step.steps[0], stamp = step.steps[1];
    ForEachListedRow(leaf, groups, chunk, [&](int64_t group, int64_t id) {
      const uint32_t last = std::exchange(leaf.row_steps[id], stamp);
      const bool is_behind = last != uint32_t(now);
      const Missed<T> missed(last, now, idle.horizon, is_behind && groups.HasTerm(group));
      const T* passage = step.history + chunk.leaf * step.history_size + missed.place;
      if (measures) {
        measuring.OverRow(id, nullptr,
                          [&](const Tile<T>& tile) { idle.Measure(passage, tile, sums); });
      }
      if (!is_behind) return;
      moving.OverRow(id, nullptr, [&](const Tile<T>& tile) { idle.Apply(passage, missed, tile); });
    });
    for (int j = 0; measures && j < kFactors; ++j) {
      for (int k = 0; k < kFactors; ++k) {
        const T* lanes = sums[std::min(j, k)][std::max(j, k)];
        found[task][j * kFactors + k] = std::accumulate(lanes, lanes + kLanes, 0.0);
      }
    }
  });

  std::vector<Products> totals(step.leaves.size());
  for (size_t task = 0; task < found.size(); ++task) {
    Products& total = totals[grouped.chunks[task].leaf];
    for (size_t k = 0; k < total.size(); ++k) total[k] += found[task][k];
  }
  for (size_t i = 0; i < totals.size(); ++i) {
    std::copy(totals[i].begin(), totals[i].end(), step.summary + i * step.summary_size);
  }
}

template void CatchUp(Call&, const Step<float>&, int);
template void CatchUp(Call&, const Step<double>&, int);

}  // namespace jk
