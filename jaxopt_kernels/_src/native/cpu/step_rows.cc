// A lazy step: merges each listed row's gradient, and steps that row where it lies.
#include "passes.h"
#include "rows.h"

namespace jk {
namespace {

template <typename T>
struct ListedRows {
  const Step<T>& step;
  GroupedTables grouped;

  int64_t Work() const { return grouped.work; }

  void AppendChunks(size_t leaf, std::vector<Chunk>& chunks) const {
    grouped.tables[leaf].AppendChunks(leaf, chunks);
  }

  template <typename OnTile>
  bool Walk(const Chunk& chunk, const Pass& pass, TileWalk<T>& walk, const OnTile& on_tile) const {
    const Leaf<T>& leaf = step.leaves[chunk.leaf];
    const Groups& groups = grouped.tables[chunk.leaf];
    std::vector<T> grad(leaf.row_size);
    bool edited = false;
    ForEachListedRow(leaf, groups, chunk, [&](int64_t group, int64_t id) {
      if (pass.reads_grad) groups.Sum(group, grad.data());
      edited = walk.OverRow(id, grad.data(), on_tile);
    });
    return edited;
  }
};

}  // namespace

template <typename T>
void StepRows(Call& call, const Step<T>& step, const TileRule<T>& rule,
              const MeasuringRule<T>* measuring) {
  const ListedRows<T> cover{step, {call, step.AllTerms()}};
  Passes(step, cover, rule, measuring).Run(call);
}

template void StepRows(Call&, const Step<float>&, const TileRule<float>&,
                       const MeasuringRule<float>*);
template void StepRows(Call&, const Step<double>&, const TileRule<double>&,
                       const MeasuringRule<double>*);

}  // namespace jk
