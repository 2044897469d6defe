// Adagrad with one sum of squares for each row.
#include "../math/adagrad.h"
#include "rows.h"

namespace jk {

template <typename T>
void StepByRow(Call& call, const Step<T>& step) {
  const Adagrad<T> rule(call);
  if (call.error().failure()) return;
  const GroupedTables grouped = GroupLeaves(call, step);
  grouped.ForEachChunk(call, [&](size_t, const Chunk& chunk, const Groups& groups) {
    const Leaf<T>& leaf = step.leaves[chunk.leaf];
    const bool moves = leaf.Moves(step.apply);
    TileWalk<T> measuring(call.max_isa, step, leaf, {true, leaf.Has(kDecays), true, false, true},
                          1);
    TileWalk<T> moving(call.max_isa, step, leaf, {false, true, true, true, true}, 1);
    std::vector<T> grad(leaf.row_size);
    ForEachListedRow(leaf, groups, chunk, [&](int64_t group, int64_t id) {
      groups.Sum(group, grad.data());
      T squares[kLanes] = {}, s = 0;
      measuring.OverRow(id, grad.data(), [&](const Tile<T>& tile) {
        ForEachLane(tile.size,
                    [&](int64_t i, int lane) { squares[lane] += rule.Square(tile.At(i)); });
      });
      leaf.slots[0].AsStored([&](const auto* x) { s = Widen(x[id]); });
      s += FoldLanes(squares) / leaf.row_size;
      moving.StoreByRow(0, id, s);
      if (!moves) return;
      const T scale = rule.root.Scaled(1, s);
      moving.OverRow(id, grad.data(), [&](const Tile<T>& tile) {
        ForEach(tile.size, [&](int64_t i) { tile.Move(i, rule.ChangeInRow(tile.At(i), scale)); });
      });
    });
  });
}

template void StepByRow(Call&, const Step<float>&);
template void StepByRow(Call&, const Step<double>&);

}  // namespace jk
