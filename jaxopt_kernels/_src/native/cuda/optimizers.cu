// Each optimizer's kernel: its arithmetic from math/, over every element or over listed rows.
#include "steps.h"

namespace jk::cuda {
namespace {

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
