// Adagrad with one sum of squares for each row.
#include "../math/adagrad.h"
#include "rows.h"

namespace jk {

// A row's sum, root and quotient each wait for the last. Those of several rows overlap.
constexpr int64_t kRowsAtOnce = 16;

template <typename T>
void StepByRow(Call& call, const Step<T>& step) {
  const Adagrad<T> rule(call);
  if (call.error().failure()) return;
  const GroupedTables grouped(call, step.AllTerms());
  std::vector<double> moved(grouped.chunks.size());
  grouped.ForEachChunk(call, [&](size_t task, const Chunk& chunk, const Groups& groups) {
    const Leaf<T>& leaf = step.leaves[chunk.leaf];
    const bool moves = step.Moves(chunk.leaf);
    TileWalk<T> measuring(call.max_isa, step, chunk.leaf,
                          {true, leaf.Has(kDecays), true, false, true});
    TileWalk<T> moving(call.max_isa, step, chunk.leaf, {false, true, true, true, true});
    std::vector<T> grads(kRowsAtOnce * leaf.row_size);
    const int64_t end = chunk.begin + chunk.size;
    for (int64_t first = chunk.begin; first < end; first += kRowsAtOnce) {
      const int64_t count = std::min(kRowsAtOnce, end - first);
      T squares[kRowsAtOnce][kLanes] = {}, scales[kRowsAtOnce];
      PrefetchPages(leaf, groups, first + count, std::min(first + 2 * count, end));
      for (int64_t k = 0; k < count; ++k) {
        if (first + k + kRowsAhead < end) PrefetchLeafRow(leaf, groups.Id(first + k + kRowsAhead));
        T* grad = grads.data() + k * leaf.row_size;
        groups.Sum(first + k, grad);
        measuring.OverRow(groups.Id(first + k), grad, [&](const Tile<T>& tile) {
          ForEachLane(tile.size,
                      [&](int64_t i, int lane) { squares[k][lane] += rule.Square(tile.At(i)); });
        });
      }
      for (int64_t k = 0; k < count; ++k) {
        const int64_t id = groups.Id(first + k);
        const T s = FoldLanes(squares[k]) / leaf.row_size + moving.LoadByRow(0, id);
        moving.StoreByRow(0, id, s);
        scales[k] = rule.root.Scaled(1, s);
      }
      for (int64_t k = 0; moves && k < count; ++k) {
        const T *grad = grads.data() + k * leaf.row_size, scale = scales[k];
        moving.OverRow(groups.Id(first + k), grad, [&](const Tile<T>& tile) {
          auto change = [&](int64_t i) { return rule.ChangeInRow(tile.At(i), scale); };
          if (step.squared_changes) {  // First, while decay still reads the old parameter.
            T lanes[kLanes] = {};
            ForEachLane(tile.size,
                        [&](int64_t i, int lane) { lanes[lane] += change(i) * change(i); });
            moved[task] += FoldLanes(lanes);
          }
          ForEach(tile.size, [&](int64_t i) { tile.Move(i, change(i)); });
        });
      }
    }
  });
  ReportChanges(step, grouped.chunks, moved);
}

template void StepByRow(Call&, const Step<float>&);
template void StepByRow(Call&, const Step<double>&);

}  // namespace jk
