// Steps every element of each leaf, or hands the call to a kernel that goes by row.
#include "passes.h"

namespace jk {
namespace {

template <typename T>
struct AllElements {
  const Step<T>& step;

  int64_t Work() const {
    int64_t elements = 0;
    for (const Leaf<T>& leaf : step.leaves) elements += leaf.size();
    return elements;
  }

  void AppendChunks(size_t leaf, std::vector<Chunk>& chunks) const {
    jk::AppendChunks(leaf, step.leaves[leaf].size(), chunks);
  }

  template <typename OnTile>
  bool Walk(const Chunk& chunk, const Pass&, TileWalk<T>& walk, const OnTile& on_tile) const {
    return walk.Over(chunk, on_tile);
  }
};

}  // namespace

template <typename T>
void StepLeaves(Call& call, int slot_count, const TileRule<T>& rule,
                const MeasuringRule<T>* measuring) {
  const Step<T> step(call, slot_count);
  call.Require(step.has_terms || !(step.by_row || step.phase == kCatchUp), "the call needs terms");
  if (call.Mismatched()) return;
  std::fill_n(step.summary, step.leaves.size() * step.summary_size, step.summary_size == 1);
  if (step.skip) return step.Finish();
  if (step.phase == kCatchUp) {
    CatchUp(call, step, slot_count);
  } else if (step.by_row) {
    StepByRow(call, step);
  } else if (step.has_terms) {
    StepRows(call, step, rule, measuring);
  } else {
    const AllElements<T> cover{step};
    Passes(step, cover, rule, measuring).Run(call);
  }
  step.Finish();
}

template void StepLeaves(Call&, int, const TileRule<float>&, const MeasuringRule<float>*);
template void StepLeaves(Call&, int, const TileRule<double>&, const MeasuringRule<double>*);

}  // namespace jk
