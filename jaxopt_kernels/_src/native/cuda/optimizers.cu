// Each optimizer's kernel: it measures the leaves that have a trust ratio, concludes, and finishes.
// A pass is one launch for each storage that the call's leaves have.
#include "passes.h"
#include "step_by_row.h"

namespace jk::cuda {
namespace {

template <typename T, typename Cover>
void Launch(Call& call, Pass<T, Cover>& pass, const AnyRule<T>& rule) {
  Grid left = pass.partials.grid;
  if constexpr (std::is_same_v<T, float> && std::is_same_v<Cover, Elements>) {
    LaunchWideLoops(call, pass, rule, left), LaunchNarrowLoops(call, pass, rule, left);
  } else if constexpr (std::is_same_v<T, float>) {
    LaunchLoop<Float32>(call, pass, rule, left);
  }
  LaunchLoop<AnyFormats<T>>(call, pass, rule, left);
}

template <typename T, typename Cover>
void RunPasses(Call& call, const Step<T>& step, std::vector<Cover> covers, const AnyRule<T>& rule) {
  auto advances = [](const Leaf<T>& leaf) { return !leaf.Has(kHasRatio) || !leaf.has_exact_slots; };
  if constexpr (std::is_same_v<Cover, Listing>) {
    if (step.phase != kFinish || std::any_of(step.leaves.begin(), step.leaves.end(), advances)) {
      SumPieces<T>(call, covers);
    }
  }
  Pass<T, Cover> pass{{call, step, covers}};
  Conclude<T> conclude(call, step);
  Grid measured, finished;
  bool has_ratios = false;
  for (size_t i = 0; i < covers.size(); ++i) {
    const Leaf<T>& leaf = step.leaves[i];
    const int blocks = pass.plan.covers[i].Blocks();
    has_ratios |= leaf.Has(kHasRatio), pass.advances[i] = advances(leaf);
    measured.Add(leaf.Has(kHasRatio) && step.phase != kFinish ? blocks : 0);
    const bool has_work = step.apply || leaf.change || advances(leaf);
    finished.Add(has_work && step.phase != kMeasure ? blocks : 0);
  }
  const SumChanges<T> changes(call, step, finished);

  if (measured.blocks()) {
    pass.measures = true;
    pass.partials = conclude.measured = {call.Scratch<double>(2 * measured.blocks()), measured};
    Launch(call, pass, rule);
  }
  if (has_ratios || !finished.blocks()) {
    call.Launch(finished.leaves(), conclude);
    pass.ratios = step.summary;
  } else {
    pass.ones = {step.summary};
  }
  pass.measures = false, pass.partials = changes.partials;
  pass.decay_enters_slots = std::visit([](auto own) { return own.kDecayEntersSlots; }, rule);
  Launch(call, pass, rule);
  changes.LaunchIfWanted(call);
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
  const Step<T> step(call, slot_count, std::holds_alternative<Adam<T>>(rule));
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
