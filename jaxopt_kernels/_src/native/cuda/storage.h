// Reads and writes a pack of a leaf: each storage format, and clipping.
#pragma once

#include "../ffi/leaves.h"
#include "elements.h"
#include "listing.h"

namespace jk::cuda {

// What a kernel needs of a call's Leaves. Each leaf has a cover, and a share of the grid once it is
// added.
template <typename T, typename Cover>
struct Plan {
  StepNumbers<T> stand_ins;
  const T *numbers, *lr_scales;
  const uint32_t* noise_key;
  bool apply;
  Grid grid;
  LeafArrays leaves[kMaxLeaves];
  Cover covers[kMaxLeaves];

  Plan(const Call& call, const Leaves<T>& step, const std::vector<Cover>& given)
      : stand_ins(step),
        numbers(call.Numbers<T>()),
        lr_scales(step.lr_scales),
        noise_key(step.noise_key),
        apply(step.apply) {
    for (size_t i = 0; i < given.size(); ++i) {
      const LeafArrays& leaf = leaves[i] = step.leaves[i];
      covers[i] = given[i];
      covers[i].packs &=
          Packs(leaf.param) && IsAligned(leaf.change, kPackSize * sizeof(T)) &&
          leaf.runs.size % kPackSize == 0 &&
          (leaf.Has(kByRow) || std::all_of(leaf.slots, leaf.slots + kMaxSlots, Packs));
    }
  }

  JK_DEVICE bool IsSkipped() const { return LookUp(stand_ins.skip, numbers) != 0; }
};

template <typename T, int V, int kSlots>
struct Values {
  Pack<T, V> p, g;
  T slots[V][kMaxSlots];
};

// One leaf in one block.
template <typename T>
class BlockLeaf {
 public:
  template <typename Cover>
  JK_DEVICE BlockLeaf(const Plan<T, Cover>& plan, int index, T ratio = 1)
      : leaf_(plan.leaves[index]),
        grad_(plan.covers[index].values),
        numbers_(LookUpAll(plan.stand_ins, plan.numbers)),
        noise_key_(plan.noise_key ? FoldIn(*plan.noise_key, leaf_.salt) : 0) {
    const T lr_scale = plan.lr_scales ? plan.lr_scales[index] : 1;
    numbers_.lr = numbers_.lr * lr_scale * ratio;
    moves_ = leaf_.change || (plan.apply && lr_scale != 0);
  }

  JK_DEVICE bool moves() const { return moves_; }

  // Reads those of the first kSlots slots that the leaf has. What is not read is 0.
  template <int V, int kSlots, typename Gradient>
  JK_DEVICE Values<T, V, kSlots> Read(int64_t at, bool reads_param,
                                      const Gradient& gradient) const {
    StoredPack<T, V, kParam> param;
    StoredPack<T, V, kSlot> slots[kMaxSlots];
    if (reads_param) param.Fetch(leaf_.param, at);
    ForEachIndex<kSlots>([&](int k) {
      if (leaf_.slots[k].first) slots[k].Fetch(leaf_.slots[k], at);
    });
    Values<T, V, kSlots> values;
    values.g = Clipped(gradient());
    values.p = param.Load(leaf_.param);
    ForEachIndex<kSlots>([&](int k) {
      const Pack<T, V> slot = slots[k].Load(leaf_.slots[k]);
      ForEachIndex<V>([&](int e) { values.slots[e][k] = slot[e]; });
    });
    return values;
  }

  template <int V, int kSlots>
  JK_DEVICE Element<T> At(const Values<T, V, kSlots>& values, int e) const {
    return {values.g[e], leaf_.Has(kDecays) ? numbers_.weight_decay * values.p[e] : -T(0),
            numbers_.lr};
  }

  template <int V, int kSlots>
  JK_DEVICE void WriteSlots(int64_t at, const Values<T, V, kSlots>& values) const {
    ForEachIndex<kSlots>([&](int k) {
      Pack<T, V> slot;
      ForEachIndex<V>([&](int e) { slot[e] = values.slots[e][k]; });
      if (leaf_.slots[k].first) WriteSlot(k, at, at, slot);
    });
  }

  // The noise is that of the parameter's `element`.
  template <int V>
  JK_DEVICE void WriteSlot(int k, int64_t at, int64_t element, const Pack<T, V>& slot) const {
    StoredPack<T, V, kSlot>::Store(leaf_.slots[k], at, noise_key_, leaf_.runs, element,
                                   [&](auto, int e) { return slot[e]; });
  }

  template <int V>
  JK_DEVICE void Move(int64_t at, const Pack<T, V>& p, const Pack<T, V>& change) const {
    if (leaf_.change) return StorePack(leaf_.change, at, change);
    StoredPack<T, V, kParam>::Store(
        leaf_.param, at, noise_key_, leaf_.runs, at,
        [&](auto format, int e) { return format.Moved(p[e], change[e]); });
  }

 private:
  template <int V>
  JK_DEVICE Pack<T, V> Clipped(Pack<T, V> g) const {
    if (!leaf_.Has(kIsClipped)) return g;
    ForEachIndex<V>([&](int e) { g[e] = g[e] * numbers_.clip_shrink * numbers_.clip_factor; });
    if (!leaf_.Has(kRoundsClipped)) return g;
    StoredPack<T, V, kGradient>::WithFormat(grad_, [&](auto format) {
      if (sizeof(format) == 2) ForEachIndex<V>([&](int e) { g[e] = format.Store(g[e]).Load(); });
    });
    return g;
  }

  const LeafArrays& leaf_;
  const Storage& grad_;
  StepNumbers<T> numbers_;
  bool moves_;
  uint32_t noise_key_;
};

}  // namespace jk::cuda
