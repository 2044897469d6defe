// Reads and writes a pack of a leaf: its parameter, its slots, and its gradient with clipping.
#pragma once

#include "elements.h"
#include "listing.h"

namespace jk::cuda {

template <typename T>
struct PlannedLeaf : LeafArrays {
  const T* slice_scales = nullptr;
  int64_t row_size = 0;

  PlannedLeaf() = default;
  explicit PlannedLeaf(const Leaf<T>& leaf)
      : LeafArrays(leaf), slice_scales(leaf.slice_scales), row_size(leaf.row_size) {}

  // Whether each pack of that width is aligned, and lies in one run and one slice.
  bool Holds(int width) const {
    auto holds = [width](const Storage& x) { return HoldsPacks(x, width); };
    return holds(param) && (Has(kByRow) || std::all_of(slots, slots + kMaxSlots, holds)) &&
           HoldsPacks(change, sizeof(T), width) && runs.size % width == 0 &&
           (!slice_scales || row_size % width == 0);
  }
};

// What a kernel needs of a call's Leaves. Each leaf has a cover.
template <typename T, typename Cover>
struct Plan {
  StepNumbers<T> stand_ins;
  const T *numbers, *lr_scales;
  const uint32_t* noise_key;
  bool apply;
  Grid grid;  // The leaves of this launch.
  PlannedLeaf<T> leaves[kMaxLeaves];
  Cover covers[kMaxLeaves];

  Plan(const Call& call, const Leaves<T>& step, const std::vector<Cover>& given)
      : stand_ins(step),
        numbers(call.Numbers<T>()),
        lr_scales(step.lr_scales),
        noise_key(step.noise_key),
        apply(step.apply) {
    for (size_t i = 0; i < given.size(); ++i) {
      const Lines lines(step.leaves[i].line);
      leaves[i] = PlannedLeaf<T>(step.leaves[i]), covers[i] = given[i];
      covers[i].Adapt(lines, leaves[i].Holds(kPackSize) && lines.HoldPacks(kPackSize));
    }
  }

  // Takes those leaves out of `left` that the loop for these formats and this rule's slots can
  // step, for the next launch. Returns its number of blocks.
  template <typename Formats, typename Rule>
  int TakeFrom(Grid& left) {
    grid = left.Take([&]([[maybe_unused]] int i) {
      if constexpr (Formats::kIsGeneral) {
        return true;
      } else {
        const PlannedLeaf<T>& leaf = leaves[i];
        return Formats::template Fit<Rule>(leaf) && leaf.Holds(Formats::kWidth) &&
               !leaf.slice_scales && Suits<Formats>(covers[i]);
      }
    });
    return grid.blocks();
  }

  JK_DEVICE bool IsSkipped() const { return LookUp(stand_ins.skip, numbers) != 0; }
};

// In place of a rule, for a general loop: those of that many slots that a leaf has.
template <int kCount>
struct SlotsUpTo : Rule {
  static constexpr int kSlots = kCount;
};

// A pack of a leaf, in registers. What was not read is 0.
template <typename T, int V>
struct Values {
  Place place;
  uint32_t key;  // For the first element's noise.
  T lr;
  bool moves;
  Pack<T, V> p, g;
  T slots[V][kMaxSlots];

  JK_DEVICE Pack<T, V> Slot(int k) const {
    return PackOf<V>([&](int e) { return slots[e][k]; });
  }
};

// One leaf as one block's threads see it, with the slots of a rule.
template <typename Formats, typename Rule>
class LeafView {
 public:
  using T = typename Formats::Number;

  template <typename Cover>
  JK_DEVICE LeafView(const Plan<T, Cover>& plan, int index, T ratio = 1)
      : leaf_(plan.leaves[index]),
        grad_(plan.covers[index].values),
        numbers_(LookUpAll(plan.stand_ins, plan.numbers)),
        ratio_(ratio),
        noise_key_(plan.noise_key ? FoldIn(*plan.noise_key, leaf_.salt) : 0) {
    const T lr_scale = plan.lr_scales ? plan.lr_scales[index] : 1;
    numbers_.lr *= lr_scale;
    moves_ = leaf_.change || (plan.apply && lr_scale != 0);
  }

  JK_DEVICE bool moves() const { return moves_; }

  JK_DEVICE uint32_t KeyAt(int64_t at) const {
    return KeyFrom(noise_key_, leaf_.runs.IndexInWhole(at));
  }

  template <int V, typename Gradient>
  JK_DEVICE Values<T, V> Read(Place place, bool reads_param, const Gradient& gradient) const {
    StoredPack<Formats, kParam, V> param;
    StoredPack<Formats, kSlot, V> slots[kMaxSlots];
    FetchedCodes<V> codes[kMaxSlots];
    if (reads_param) param.Fetch(leaf_.param, place.at);
    ForEachSlot([&](int k) {
      if (IsInBlocks()) return codes[k].Fetch(leaf_.slots[k], place);
      slots[k].Fetch(leaf_.slots[k], place.at);
    });

    Values<T, V> values{place, 0, numbers_.lr * ratio_, moves_, {}, Clipped(gradient()), {}};
    values.key = KeyAt(place.at), values.p = param.Load(leaf_.param);
    if (Formats::kIsGeneral && leaf_.slice_scales) {
      const T scale = leaf_.slice_scales[place.at / leaf_.row_size];
      values.lr = numbers_.lr * (scale * ratio_), values.moves &= scale != 0 || leaf_.change;
    }
    Pack<T, V> slot{};
    ForEachSlot([&](int k) {
      if (!IsInBlocks()) {
        slot = slots[k].Load(leaf_.slots[k]);
      } else if constexpr (Formats::kMayHaveBlocks) {
        slot = codes[k].Load(KindOf(k), slot);
      }
      ForEachIndex<V>([&](int e) { values.slots[e][k] = slot[e]; });
    });
    return values;
  }

  template <int V>
  JK_DEVICE Element<T> At(const Values<T, V>& values, int e) const {
    const T decay = leaf_.Has(kDecays) ? numbers_.weight_decay * values.p[e] : -T(0);
    return {values.g[e], decay, values.lr};
  }

  // All lanes that hold one block's packs must call this, or none.
  template <int V>
  JK_DEVICE void WriteSlots(const Values<T, V>& values) const {
    [[maybe_unused]] Pack<T, V> squares{};
    ForEachSlot([&](int k) {
      if (!IsInBlocks()) {
        StoredPack<Formats, kSlot, V>::Store(leaf_.slots[k], values.place.at, values.key,
                                             [&](auto, int e) { return values.slots[e][k]; });
      } else if constexpr (Formats::kMayHaveBlocks) {
        Encoder<V>(leaf_.slots[k], values.place, values.key)
            .Store(KindOf(k), values.Slot(k), squares);
      }
    });
  }

  template <int V>
  JK_DEVICE void WriteSlotsIfExact(const Values<T, V>& values) const {
    if (!leaf_.has_exact_slots) return;
    ForEachSlot([&](int k) { StorePack(leaf_.slots[k].first, values.place.at, values.Slot(k)); });
  }

  template <int V>
  JK_DEVICE void Move(const Values<T, V>& values, const Pack<T, V>& change) const {
    if (leaf_.change) return StorePack(leaf_.change, values.place.at, change);
    StoredPack<Formats, kParam, V>::Store(
        leaf_.param, values.place.at, values.key,
        [&](auto format, int e) { return format.Moved(values.p[e], change[e]); });
  }

 private:
  // From the last, since directions are kept over the next slot.
  template <typename Visit>
  JK_DEVICE void ForEachSlot(const Visit& visit) const {
    ForEachIndex<Rule::kSlots>([&](int back) {
      const int k = Rule::kSlots - 1 - back;
      if (!Formats::kIsGeneral || leaf_.slots[k].first) visit(k);
    });
  }

  JK_DEVICE bool IsInBlocks() const {
    return Formats::kMayHaveBlocks && (!Formats::kIsGeneral || leaf_.line);
  }

  JK_DEVICE Storage::Kind KindOf(int k) const {
    return Formats::template KindOfSlot<Rule>(leaf_.slots[k], k);
  }

  template <int V>
  JK_DEVICE Pack<T, V> Clipped(Pack<T, V> g) const {
    if (!leaf_.Has(kIsClipped)) return g;
    ForEachIndex<V>([&](int e) { g[e] = g[e] * numbers_.clip_shrink * numbers_.clip_factor; });
    if (!leaf_.Has(kRoundsClipped)) return g;
    Formats::template WithFormat<kGradient, V>(grad_, [&](auto format) {
      if (sizeof(format) == 2) ForEachIndex<V>([&](int e) { g[e] = format.Store(g[e]).Load(); });
    });
    return g;
  }

  // A copy keeps the pointers in registers. That pays only where a pack is little work.
  static constexpr bool kCopies = !Formats::kIsGeneral && !Formats::kMayHaveBlocks;
  std::conditional_t<kCopies, PlannedLeaf<T>, const PlannedLeaf<T>&> leaf_;
  const Storage& grad_;
  StepNumbers<T> numbers_;
  T ratio_;
  uint32_t noise_key_;
  bool moves_;
};

}  // namespace jk::cuda
