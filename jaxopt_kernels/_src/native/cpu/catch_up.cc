// Gives each listed row the idle steps that it has missed. See engine/catching_up.py.
#include <array>

#include "rows.h"

namespace jk {
namespace {

// Same order as Form in engine/idling.py.
enum Form : int64_t { kCoasts = 1, kFades = 2, kIsAdam = 4, kGivesProducts = 8 };

using Products = std::array<double, kFactors * kFactors>;

// The numbers of one passage. In the history, each has a row of its own.
template <typename Numbers, typename T>
Numbers Read(const T*& number, int64_t horizon) {
  std::array<T, sizeof(Numbers) / sizeof(T)> values;
  for (T& value : values) value = *number, number += horizon;
  return BitCast<Numbers>(values);
}

template <typename T>
class Idle {
 public:
  Idle(Call& call, int slot_count)
      : form_(call.Option("form")),
        slot_count_(slot_count),
        eps_(Has(kIsAdam) ? call.Number("eps") : 0) {
    const int slots = Has(kIsAdam) ? 2 : Has(kCoasts) + Has(kFades);
    call.Require(Size() && slots <= slot_count, "the form does not fit the slots");
  }

  bool Has(Form form) const { return form_ & form; }

  int64_t Size() const {
    if (Has(kIsAdam)) return sizeof(AdamIdling<T>) / sizeof(T);
    return (Has(kCoasts) * sizeof(Coasting<T>) + Has(kFades) * sizeof(Fading<T>)) / sizeof(T);
  }

  void Apply(const T* passage, int64_t horizon, const Tile<T>& tile) const {
    if (Has(kIsAdam)) return ApplyAdam(Read<AdamIdling<T>>(passage, horizon), tile);
    if (Has(kFades)) Fade(Read<Fading<T>>(passage, horizon), tile);
    if (!Has(kCoasts)) return;
    const auto idle = Read<Coasting<T>>(passage, horizon);
    ForEach(tile.size, [=, v = tile.slots[slot_count_ - 1]](int64_t i) {
      const T p = tile.Param(i), change = idle.Change(p, v[i]);
      v[i] = idle.Velocity(p, v[i]);
      tile.Move(i, OrNegativeZero(change));
    });
  }

  // Adds the products that the history holds for these elements today.
  void Measure(const T* passage, int64_t horizon, const Tile<T>& tile,
               T (&sums)[kFactors][kFactors][kLanes]) const {
    const auto idle = Read<AdamIdling<T>>(passage, horizon);
    ForEachLane(tile.size, [&, idle, eps = eps_](int64_t i, int lane) {
      T z[kFactors];
      idle.Parts(tile.Slot(0, i), tile.Slot(1, i), eps, z + 1);
      z[0] = tile.Param(i) + idle.Change(tile.Param(i), z + 1);
      for (int k = 0; k < kAdamParts; ++k) z[1 + k] *= idle.part_kept[k];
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

  void ApplyAdam(const AdamIdling<T> idle, const Tile<T>& tile) const {
    ForEach(tile.size, [=, m = tile.slots[0], v = tile.slots[1], eps = eps_](int64_t i) {
      T parts[kAdamParts];
      idle.Parts(m[i], v[i], eps, parts);
      m[i] *= idle.m_kept, v[i] *= idle.v_kept;
      tile.Move(i, OrNegativeZero(idle.Change(tile.Param(i), parts)));
    });
  }

  int64_t form_;
  int slot_count_;
  T eps_;
};

}  // namespace

template <typename T>
void CatchUp(Call& call, const Step<T>& step, int slot_count) {
  const Idle<T> idle(call, slot_count);
  if (call.error().failure()) return;
  const int64_t horizon = step.history_size / idle.Size();
  call.Require(horizon && step.apply && !step.by_row, "the history or the call has the wrong form");
  if (call.error().failure()) return;

  const bool measures = idle.Has(kGivesProducts) && idle.Has(kIsAdam);
  const bool moves = idle.Has(kIsAdam) || idle.Has(kCoasts);
  const GroupedTables grouped = GroupLeaves(call, step);
  std::vector<Products> found(measures ? grouped.chunks.size() : 0);
  grouped.ForEachChunk(call, [&](size_t task, const Chunk& chunk, const Groups& groups) {
    const Leaf<T>& leaf = step.leaves[chunk.leaf];
    TileWalk<T> measuring(call.max_isa, step, leaf, {true, true, false, false, true}, 1);
    TileWalk<T> moving(call.max_isa, step, leaf, {false, moves, false, moves, true}, 1);
    T sums[kFactors][kFactors][kLanes] = {};
    const int32_t now = step.steps[0], stamp = step.steps[1];
    ForEachListedRow(leaf, groups, chunk, [&](int64_t, int64_t id) {
      const uint32_t last = std::exchange(leaf.row_steps[id], stamp);
      const T* passage = step.history + chunk.leaf * step.history_size + last % uint32_t(horizon);
      if (measures) {
        measuring.OverRow(id, nullptr,
                          [&](const Tile<T>& tile) { idle.Measure(passage, horizon, tile, sums); });
      }
      if (last == uint32_t(now)) return;
      moving.OverRow(id, nullptr, [&](const Tile<T>& tile) { idle.Apply(passage, horizon, tile); });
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
