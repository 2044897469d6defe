// Each optimizer's kernel, in three launches over all leaves of a call: measure, conclude, finish.
//
// Only a leaf with a trust ratio is measured. Unless its slots are exact, both of its passes
// advance them, and only the second stores.
#include "../ffi/rules.h"
#include "steps.h"

namespace jk::cuda {
namespace {

// Calls use(rule), with its numbers looked up. std::visit would call through host pointers.
//
// Nearly all of a kernel's code reads and writes, so one kernel for all rules compiles several
// times as fast as one for each. All threads take the same branch.
template <size_t kIndex = 0, typename T, typename Use>
JK_DEVICE void WithRule(const AnyRule<T>& stand_in, const T* numbers, const Use& use) {
  if constexpr (kIndex < kRuleCount) {
    if (const auto* rule = std::get_if<kIndex>(&stand_in)) return use(LookUpAll(*rule, numbers));
    WithRule<kIndex + 1>(stand_in, numbers, use);
  }
}

// A dense float32 step is bound by memory, and needs many threads' loads in flight.
template <typename T, typename Cover>
constexpr int BlocksPerCore() {
  return std::is_same_v<T, float> && std::is_same_v<Cover, Elements> ? 3 : 2;
}

template <typename T, typename Cover>
struct Measure {
  using Shared = BlockSums<T, 2>;
  static constexpr int kBlocksPerCore = BlocksPerCore<T, Cover>();
  Plan<T, Cover> plan;
  Adam<T> stand_in;
  double* partials;

  JK_DEVICE void operator()(int block, Shared& shared) const {
    if (plan.IsSkipped()) return;
    const Share share = plan.grid.Find(block);
    const BlockLeaf<T> leaf(plan, share.leaf);
    const Adam<T> rule = LookUpAll(stand_in, plan.numbers);
    const bool stores = plan.leaves[share.leaf].has_exact_slots;
    shared.Gather([&](int thread, T* sums) {
      auto visit = [&](auto width, int64_t at, const auto& gradient) {
        constexpr int V = decltype(width)::value;
        auto values = leaf.template Read<V, 2>(at, true, gradient);
        ForEachIndex<V>([&](int e) {
          rule.Advance(leaf.At(values, e), values.slots[e]);
          const T u = rule.Direction(leaf.At(values, e), values.slots[e]);
          sums[0] += values.p[e] * values.p[e], sums[1] += u * u;
        });
        if (stores) leaf.WriteSlots(at, values);
      };
      plan.covers[share.leaf].template ForEachPack<T>(share, thread, visit);
    });
    shared.Leave(partials, block);
  }
};

template <typename T, typename Cover>
struct Finish {
  using Shared = NoSharedMemory;
  static constexpr int kBlocksPerCore = BlocksPerCore<T, Cover>();
  Plan<T, Cover> plan;
  AnyRule<T> stand_in;
  const T* ratios;
  bool decay_enters_slots = false, advances_leaf[kMaxLeaves] = {};

  JK_DEVICE void operator()(int block, Shared&) const {
    // From the end, which the cache still holds if the leaves were just read.
    const Share share = plan.grid.Find(plan.grid.blocks() - 1 - block);
    const LeafArrays& arrays = plan.leaves[share.leaf];
    const BlockLeaf<T> leaf(plan, share.leaf, ratios[share.leaf]);
    const bool skipped = plan.IsSkipped(), advances = advances_leaf[share.leaf];
    const bool reads_param = leaf.moves() || (decay_enters_slots && arrays.Has(kDecays));
    if (skipped ? !arrays.change : !advances && !leaf.moves()) return;

    auto visit = [&](auto width, int64_t at, const auto& gradient) {
      constexpr int V = decltype(width)::value;
      Pack<T, V> change{};
      if (skipped) return StorePack(arrays.change, at, change);
      auto values = leaf.template Read<V, kMaxSlots>(
          at, reads_param, [&] { return advances ? gradient() : Pack<T, V>{}; });
      WithRule(stand_in, plan.numbers, [&](const auto& rule) {
        ForEachIndex<V>([&](int e) {
          if (advances) rule.Advance(leaf.At(values, e), values.slots[e]);
          change[e] = rule.Change(leaf.At(values, e), values.slots[e]);
        });
      });
      if (advances) leaf.WriteSlots(at, values);
      if (leaf.moves()) leaf.Move(at, values.p, change);
    };
    EachThread(
        [&](int thread) { plan.covers[share.leaf].template ForEachPack<T>(share, thread, visit); });
  }
};

template <typename T, typename Cover>
void RunPasses(Call& call, const Step<T>& step, std::vector<Cover> covers, const AnyRule<T>& rule) {
  const int count = static_cast<int>(covers.size());
  const Adam<T>* adam = std::get_if<Adam<T>>(&rule);
  Conclude<T> conclude(call, step);
  bool advances[kMaxLeaves] = {}, reads_gradient = step.phase != kFinish;
  for (int i = 0; i < count; ++i) {
    conclude.has_ratio[i] = adam && step.leaves[i].Has(kHasRatio);
    reads_gradient |= advances[i] = !conclude.has_ratio[i] || !step.leaves[i].has_exact_slots;
    const bool measures = conclude.has_ratio[i] && step.phase != kFinish;
    conclude.measured.Add(measures ? covers[i].size() : 0, Cover::kLeastShare);
  }
  if constexpr (std::is_same_v<Cover, Listing>) {
    if (reads_gradient) SumTiles<T>(call, covers);
  }

  Finish<T, Cover> finish{{call, step, covers}, rule, step.summary};
  if (const int blocks = conclude.measured.blocks()) {
    Measure<T, Cover> measure{finish.plan, *adam, call.Scratch<double>(2 * blocks)};
    measure.plan.grid = conclude.measured, conclude.partials = measure.partials;
    call.Launch(blocks, measure);
  }
  call.Launch(count, conclude);
  if (step.phase == kMeasure) return;

  finish.decay_enters_slots = std::visit([](auto own) { return own.kDecayEntersSlots; }, rule);
  for (int i = 0; i < count; ++i) {
    const bool has_work = step.apply || step.leaves[i].change || advances[i];
    finish.advances_leaf[i] = advances[i];
    finish.plan.grid.Add(has_work ? covers[i].size() : 0, Cover::kLeastShare);
  }
  call.Launch(finish.plan.grid.blocks(), finish);
}

template <typename T>
Elements ElementsOf(const Leaf<T>& leaf) {
  Elements elements(leaf.grad);
  elements.count = leaf.size();
  if (leaf.Has(kIsSparse)) {
    elements.is_sparse = true, elements.ids = leaf.ids, elements.id_count = leaf.id_count;
    elements.row_size = leaf.row_size, elements.packs &= leaf.row_size % kPackSize == 0;
  }
  return elements;
}

template <typename T>
void StepLeaves(Call& call, const AnyRule<T>& rule, int slot_count) {
  const Step<T> step(call, slot_count);
  call.Require(step.leaves.size() <= kMaxLeaves, "there are too many leaves for one call");
  const std::vector<Listing> listings = ListTables(call, step.AllTerms());
  if (!call.IsReady()) return;

  if (step.by_row) return StepByRow(call, step, listings);
  if (step.has_terms) return RunPasses(call, step, listings, rule);
  std::vector<Elements> elements;
  for (const Leaf<T>& leaf : step.leaves) elements.push_back(ElementsOf(leaf));
  RunPasses(call, step, elements, rule);
}

template <typename T, typename Rule>
struct Stepper {
  static void Run(Call& call) { StepLeaves<T>(call, Rule(call), Rule::kSlots); }
};

[[maybe_unused]] const bool exported = ExportRules<Call, Stepper>();

}  // namespace
}  // namespace jk::cuda
