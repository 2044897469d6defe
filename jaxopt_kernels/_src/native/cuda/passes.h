// The two passes of a step over a cover's elements, for given formats and a given rule.
//
// Only a leaf with a trust ratio is measured. Unless its slots are exact, both of its passes
// advance them, and only the second stores.
#pragma once

#include "../ffi/rules.h"
#include "summary.h"

namespace jk::cuda {

template <typename T, typename Cover>
struct Pass {
  Plan<T, Cover> plan;
  bool measures = false;
  Partials partials = {};
  // The rest is for the pass that finishes.
  const T* ratios = nullptr;
  Ones<T> ones = {};
  bool decay_enters_slots = false, advances[kMaxLeaves] = {};
};

// A step is bound by memory, and needs many loads in flight. Narrow packs take many threads for it.
template <typename Formats, int kSlots>
constexpr int BlocksPerCore() {
  if (Formats::kIsGeneral) return 2;
  if (Formats::kWidth == kPackSize) return 3;
  return Formats::kMayHaveBlocks && kSlots > 2 ? 1 : 2;
}

template <typename Formats, typename Cover>
struct Measure {
  using T = typename Formats::Number;
  using Shared = BlockSums<T, 2>;
  static constexpr int kBlocksPerCore = BlocksPerCore<Formats, 2>();
  Pass<T, Cover> pass;
  Adam<T> stand_in;

  JK_DEVICE void operator()(int block, Shared& shared) const {
    const Plan<T, Cover>& plan = pass.plan;
    if (plan.IsSkipped()) return;
    const Share share = plan.grid.Find(block);
    const LeafView<Formats, Adam<T>> leaf(plan, share.leaf);
    const Adam<T> rule = LookUpAll(stand_in, plan.numbers);
    shared.Leave(pass.partials, share, [&](int thread, T* sums) {
      auto visit = [&](auto width, Place place, const auto& gradient, bool) {
        constexpr int V = decltype(width)::value;
        auto values = leaf.template Read<V>(place, true, gradient);
        ForEachIndex<V>([&](int e) {
          rule.Advance(leaf.At(values, e), values.slots[e]);
          const T u = rule.Direction(leaf.At(values, e), values.slots[e]);
          sums[0] += values.p[e] * values.p[e], sums[1] += u * u;
        });
        leaf.WriteSlotsIfExact(values);
      };
      plan.covers[share.leaf].template ForEachPack<Formats>(share, thread, visit);
    });
  }
};

// Calls use(rule), with its numbers looked up. std::visit would call through host pointers.
template <size_t kIndex = 0, typename T, typename Use>
JK_DEVICE void WithRule(const AnyRule<T>& stand_in, const T* numbers, const Use& use) {
  if constexpr (kIndex < kRuleCount) {
    if (const auto* rule = std::get_if<kIndex>(&stand_in)) return use(LookUpAll(*rule, numbers));
    WithRule<kIndex + 1>(stand_in, numbers, use);
  }
}

// The general loop is nearly all reading and writing, so it serves every rule, and asks for each
// pack which it is. One for each rule would take several times as long to compile.
template <typename Formats, typename Cover, typename Rule>
struct Finish {
  using T = typename Formats::Number;
  using Shared = BlockSums<T, 1>;
  using Slots = std::conditional_t<Formats::kIsGeneral, SlotsUpTo<kMaxSlots>, Rule>;
  static constexpr int kBlocksPerCore = BlocksPerCore<Formats, Slots::kSlots>();
  Pass<T, Cover> pass;
  Rule stand_in;

  JK_DEVICE void operator()(int block, Shared& shared) const {
    const Plan<T, Cover>& plan = pass.plan;
    pass.ones.Write(block, plan.grid);
    // Dense leaves go from the end, which the cache still holds if they were just read. Rows go
    // from the start, where a vocabulary has the ids with the most terms.
    const bool is_dense = std::is_same_v<Cover, Elements>;
    const Share share = plan.grid.Find(is_dense ? plan.grid.blocks() - 1 - block : block);
    if (plan.IsSkipped()) return ClearChange<Formats>(plan, share);
    if constexpr (Formats::kIsGeneral) {
      Walk(share, shared, [&](const auto& use) { WithRule(stand_in, plan.numbers, use); });
    } else {
      const Rule rule = LookUpAll(stand_in, plan.numbers);
      Walk(share, shared, [&](const auto& use) { use(rule); });
    }
  }

  template <typename WithOwnRule>
  JK_DEVICE void Walk(Share share, Shared& shared, const WithOwnRule& with_rule) const {
    const Plan<T, Cover>& plan = pass.plan;
    const LeafView<Formats, Slots> leaf(plan, share.leaf,
                                        pass.ratios ? pass.ratios[share.leaf] : 1);
    const bool advances = pass.advances[share.leaf];
    const bool reads_param =
        leaf.moves() || (pass.decay_enters_slots && plan.leaves[share.leaf].Has(kDecays));
    shared.Leave(pass.partials, share, [&](int thread, T* squared_change) {
      auto visit = [&](auto width, Place place, const auto& gradient, bool has_term) {
        constexpr int V = decltype(width)::value;
        auto values = leaf.template Read<V>(place, reads_param,
                                            [&] { return advances ? gradient() : Pack<T, V>{}; });
        Pack<T, V> change{};
        with_rule([&](const auto& rule) {
          if (advances) {
            ForEachIndex<V>([&](int e) { rule.Advance(leaf.At(values, e), values.slots[e]); });
          }
          if (!values.moves) return;
          change =
              PackOf<V>([&](int e) { return rule.Change(leaf.At(values, e), values.slots[e]); });
        });
        if (values.moves) leaf.Move(values, change);
        if (has_term) ForEachIndex<V>([&](int e) { *squared_change += change[e] * change[e]; });
        if (advances) leaf.WriteSlots(values);
      };
      if (!advances && !leaf.moves()) return;
      plan.covers[share.leaf].template ForEachPack<Formats>(share, thread, visit);
    });
  }
};

// Launches the pass for those leaves of `left` that have these formats, and takes them out of it.
template <typename Formats, typename Cover, typename T = typename Formats::Number>
void LaunchLoop(Call& call, Pass<T, Cover>& pass, const AnyRule<T>& any_rule, Grid& left) {
  if (pass.measures) {
    const int blocks = pass.plan.template TakeFrom<Formats, Adam<T>>(left);
    if (blocks) call.Launch(blocks, Measure<Formats, Cover>{pass, std::get<Adam<T>>(any_rule)});
    return;
  }
  auto finish = [&](const auto& rule) {
    using Rule = std::decay_t<decltype(rule)>;
    const int blocks = pass.plan.template TakeFrom<Formats, Rule>(left);
    if (blocks) call.Launch(blocks, Finish<Formats, Cover, Rule>{pass, rule});
  };
  if constexpr (Formats::kIsGeneral) {
    finish(any_rule);
  } else {
    std::visit(finish, any_rule);
  }
}

// Each is LaunchLoop for some common storages, in a file of its own so that they compile at once.
void LaunchWideLoops(Call&, Pass<float, Elements>&, const AnyRule<float>&, Grid& left);
void LaunchNarrowLoops(Call&, Pass<float, Elements>&, const AnyRule<float>&, Grid& left);

}  // namespace jk::cuda
