// Reads and writes a pack of a leaf: masters, 16-bit formats, clipping and rounding.
#pragma once

#include "../ffi/leaves.h"
#include "elements.h"
#include "listing.h"

namespace jk::cuda {

// What a kernel needs of a Leaf, but for its gradient.
template <typename T>
struct LeafArrays {
  Array param, slots[kMaxSlots];
  T *master, *change;
  const uint32_t* run_starts;
  int64_t run_size;
  uint32_t salts[1 + kMaxSlots], flags;
  bool has_other_slots;

  LeafArrays() = default;

  explicit LeafArrays(const Leaf<T>& leaf)
      : param(leaf.param),
        master(leaf.master),
        change(leaf.change),
        run_starts(leaf.run_starts),
        run_size(leaf.run_count ? leaf.size() / leaf.run_count : 0),
        flags(leaf.flags),
        has_other_slots(leaf.has_other_slots) {
    for (int k = 0; k < kMaxSlots; ++k) slots[k] = Array(leaf.slots[k]);
    std::copy_n(leaf.salts, 1 + kMaxSlots, salts);
  }

  JK_PORTABLE bool Has(LeafFlags flag) const { return flags & flag; }

  bool Packs() const {
    const bool others = Has(kByRow) || std::all_of(slots, slots + kMaxSlots,
                                                   [](Array slot) { return slot.Packs(); });
    return others && param.Packs() && Array(master).Packs() && Array(change).Packs() &&
           run_size % kPackSize == 0;
  }
};

// What a kernel needs of a call's Leaves. Each leaf has a cover, and a share of the grid once it is
// added.
template <typename T, typename Cover>
struct Plan {
  StepNumbers<T> stand_ins;
  const T *numbers, *lr_scales;
  const uint32_t* noise_key;
  bool apply;
  Grid grid;
  LeafArrays<T> leaves[kMaxLeaves] = {};
  Cover covers[kMaxLeaves];

  Plan(const Call& call, const Leaves<T>& step, const std::vector<Cover>& given)
      : stand_ins(step),
        numbers(call.Numbers<T>()),
        lr_scales(step.lr_scales),
        noise_key(step.noise_key),
        apply(step.apply) {
    for (size_t i = 0; i < given.size(); ++i) {
      leaves[i] = LeafArrays<T>(step.leaves[i]), covers[i] = given[i];
      covers[i].packs &= leaves[i].Packs();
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
class Storage {
 public:
  template <typename Cover>
  JK_DEVICE Storage(const Plan<T, Cover>& plan, int index, T ratio = 1)
      : leaf_(plan.leaves[index]),
        grad_(plan.covers[index].values),
        numbers_(LookUpAll(plan.stand_ins, plan.numbers)),
        stochastic_(plan.noise_key),
        noise_key_(stochastic_ ? *plan.noise_key : 0) {
    const T lr_scale = plan.lr_scales ? plan.lr_scales[index] : 1;
    numbers_.lr = numbers_.lr * lr_scale * ratio;
    moves_ = leaf_.change || (plan.apply && lr_scale != 0);
  }

  JK_DEVICE bool moves() const { return moves_; }

  // Reads those of the first kSlots slots that the leaf has. What is not read is 0.
  template <int V, int kSlots, typename Gradient>
  JK_DEVICE Values<T, V, kSlots> Read(int64_t at, bool reads_param,
                                      const Gradient& gradient) const {
    Fetched<V> param{}, master{}, slots[kMaxSlots] = {};
    if (reads_param) param = leaf_.param.template Fetch<V>(at);
    if (reads_param && leaf_.master) master = Array(leaf_.master).template Fetch<V>(at);
    ForEachIndex<kSlots>([&](int k) {
      if (leaf_.slots[k].data) slots[k] = leaf_.slots[k].template Fetch<V>(at);
    });
    Values<T, V, kSlots> values;
    values.g = Clipped(gradient());
    values.p = Weights(param, master);
    ForEachIndex<kSlots>([&](int k) {
      const auto slot = leaf_.slots[k].template Widened<T>(slots[k]);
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
      if (leaf_.slots[k].data) WriteSlot(k, at, at, slot);
    });
  }

  // The noise is that of the parameter's `element`.
  template <int V>
  JK_DEVICE void WriteSlot(int k, int64_t at, int64_t element, const Pack<T, V>& slot) const {
    Store(leaf_.slots[k], leaf_.salts[1 + k], at, element, slot);
  }

  template <int V>
  JK_DEVICE void Move(int64_t at, Pack<T, V> p, Pack<T, V> change) const {
    if (leaf_.change) return Array(leaf_.change).Store(at, change);
    // The change is rounded first, as an update in the parameter's format would be.
    if (leaf_.param.Is16Bit() && !leaf_.master && !stochastic_)
      change = leaf_.param.Rounded(change);
    ForEachIndex<V>([&](int e) { p[e] += change[e]; });
    if (!leaf_.master) return Store(leaf_.param, leaf_.salts[0], at, at, p);
    Array(leaf_.master).Store(at, p);
    leaf_.param.Store(at, p);
  }

 private:
  template <int V>
  JK_DEVICE Pack<T, V> Clipped(Pack<T, V> g) const {
    if (!leaf_.Has(kIsClipped)) return g;
    ForEachIndex<V>([&](int e) { g[e] = g[e] * numbers_.clip_shrink * numbers_.clip_factor; });
    return leaf_.Has(kRoundsClipped) && grad_.Is16Bit() ? grad_.Rounded(g) : g;
  }

  // A master holds where it still casts to the parameter; elsewhere the parameter was edited.
  template <int V>
  JK_DEVICE Pack<T, V> Weights(const Fetched<V>& param, const Fetched<V>& master) const {
    Pack<T, V> p = leaf_.param.template Widened<T>(param);
    if (!leaf_.master) return p;
    leaf_.param.As16Bit([&](auto type) {
      ForEachIndex<V>([&](int e) {
        const float kept = BitCast<float>(master.words[e]);
        if (RoundedBits<decltype(type)>(kept) == param.Half(e)) p[e] = kept;
      });
    });
    return p;
  }

  template <int V>
  JK_DEVICE void Store(const Array& array, uint32_t salt, int64_t at, int64_t element,
                       const Pack<T, V>& x) const {
    if (!stochastic_ || !array.Is16Bit()) return array.Store(at, x);
    const uint32_t key = FoldIn(noise_key_, salt), index = IndexInWhole(element);
    array.Store16<V>(at, [&](auto type, int e) {
      return StochasticBits<decltype(type)>(float(x[e]), Noise(key, index + e));
    });
  }

  // Modulo 2³².
  JK_DEVICE uint32_t IndexInWhole(int64_t i) const {
    if (!leaf_.run_starts) return static_cast<uint32_t>(i);
    const int64_t run = i / leaf_.run_size;
    return leaf_.run_starts[run] + static_cast<uint32_t>(i - run * leaf_.run_size);
  }

  const LeafArrays<T>& leaf_;
  const Array& grad_;
  StepNumbers<T> numbers_;
  bool stochastic_, moves_;
  uint32_t noise_key_;
};

}  // namespace jk::cuda
