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

  // A chunk has one rate, so it ends with its slice if that has a scale of its own.
  void AppendChunks(size_t i, std::vector<Chunk>& chunks) const {
    const Leaf<T>& leaf = step.leaves[i];
    const int64_t run = leaf.slice_scales ? leaf.row_size : leaf.size();
    for (int64_t begin = 0; begin < leaf.size(); begin += run) {
      jk::AppendChunks(i, run, chunks, begin);
    }
  }

  template <typename OnTile>
  bool Walk(const Chunk& chunk, const Pass&, TileWalk<T>& walk, const OnTile& on_tile) const {
    return walk.Over(chunk, on_tile);
  }
};

// Gives the results that repeat the summary, or that a skipped step has left unset.
template <typename T>
void Finish(const Step<T>& step) {
  for (size_t i = 0; i < step.leaves.size(); ++i) {
    const Leaf<T>& leaf = step.leaves[i];
    if (leaf.change && step.skip) std::fill_n(static_cast<T*>(leaf.change), leaf.size(), 0);
    if (leaf.ratio) *leaf.ratio = step.summary[i];
  }
}

}  // namespace

template <typename T>
void StepLeaves(Call& call, int slot_count, const TileRule<T>& rule,
                const MeasuringRule<T>* measuring) {
  const Step<T> step(call, slot_count);
  if (call.Mismatched()) return;
  const bool gives_sums = step.phase == kMeasure;
  std::fill_n(step.summary, step.leaves.size() * (gives_sums ? 2 : 1), gives_sums ? 0 : 1);
  if (step.skip) return Finish(step);
  if (step.by_row) {
    StepByRow(call, step);
  } else if (step.has_terms) {
    StepRows(call, step, rule, measuring);
  } else {
    const AllElements<T> cover{step};
    Passes(step, cover, rule, measuring).Run(call);
  }
  Finish(step);
}

template void StepLeaves(Call&, int, const TileRule<float>&, const MeasuringRule<float>*);
template void StepLeaves(Call&, int, const TileRule<double>&, const MeasuringRule<double>*);

}  // namespace jk
