// A row's team is in one warp. It reads the row twice, the second time from the cache.
#include "../math/adagrad.h"
#include "step_by_row.h"
#include "summary.h"

namespace jk::cuda {
namespace {

template <typename Formats>
struct ByRow {
  using T = typename Formats::Number;
  using Shared = BlockSums<T, 1>;
  using View = LeafView<Formats, SlotsUpTo<0>>;
  static constexpr int kBlocksPerCore = Formats::kIsGeneral ? 2 : 3;
  Plan<T, Listing> plan;
  Adagrad<T> stand_in;
  Ones<T> ones;
  Partials changes;

  JK_DEVICE void operator()(int block, Shared& shared) const {
    ones.Write(block, plan.grid);
    const Share share = plan.grid.Find(block);
    if (plan.IsSkipped()) return ClearChange<Formats>(plan, share);
    const Listing& table = plan.covers[share.leaf];
    const View leaf(plan, share.leaf);
    const Adagrad<T> rule = LookUpAll(stand_in, plan.numbers);
    const LeafArrays& arrays = plan.leaves[share.leaf];
    shared.Leave(changes, share, [&](int thread, T* squared_change) {
      WithWidth<Formats>(table.packs, [&](auto width) {
        constexpr int V = decltype(width)::value;
        table.ForEachRow(share, thread, [&](int64_t row, const Run& run) {
          auto for_each_pack = [&](bool reads_param, const auto& visit) {
            table.ForEachPlace<Formats, V>(row, thread, [&](Place place, int64_t column) {
              auto gradient = [&] { return table.Sum<Formats, V>(run, column); };
              visit(leaf.template Read<V>(place, reads_param, gradient));
            });
          };
          const Lanes team{table.teams.LaneOf(thread), table.teams.lanes()};
          T squares = 0, scale = 0;
          StoredPack<Formats, kSlot, 1> old;
          if (!team.own) old.Fetch(arrays.slots[0], row);
          for_each_pack(arrays.Has(kDecays), [&](const auto& values) {
            ForEachIndex<V>([&](int e) { squares += rule.Square(leaf.At(values, e)); });
          });
          squares = team.ToFirst(squares, std::plus<T>());
          if (!team.own) {
            const T s = old.Load(arrays.slots[0])[0] + squares / table.row_size;
            old.Store(arrays.slots[0], row, leaf.KeyAt(row * table.row_size),
                      [&](auto, int) { return s; });
            scale = rule.root.Scaled(1, s);
          }
          if (!leaf.moves()) return;
          scale = team.From(0, scale);
          for_each_pack(true, [&](const auto& values) {
            const auto change =
                PackOf<V>([&](int e) { return rule.ChangeInRow(leaf.At(values, e), scale); });
            leaf.Move(values, change);
            ForEachIndex<V>([&](int e) { *squared_change += change[e] * change[e]; });
          });
        });
      });
    });
  }
};

}  // namespace

template <typename T>
void StepByRow(Call& call, const Step<T>& step, std::vector<Listing> listings) {
  SumPieces<T>(call, listings);
  Plan<T, Listing> plan(call, step, listings);
  Grid left;
  for (size_t i = 0; i < listings.size(); ++i) {
    plan.covers[i].Adapt(Lines(), true, /*most_lanes=*/kWarpSize);
    left.Add(plan.covers[i].Blocks());
  }
  const SumChanges<T> changes(call, step, left);
  if (!left.blocks()) call.Launch(left.leaves(), Conclude<T>(call, step));
  auto launch = [&](auto formats) {
    using Formats = decltype(formats);
    const int blocks = plan.template TakeFrom<Formats, Adagrad<T>>(left);
    call.Launch(blocks, ByRow<Formats>{plan, Adagrad<T>(call), {step.summary}, changes.partials});
  };
  if constexpr (std::is_same_v<T, float>) launch(Float32());
  launch(AnyFormats<T>());
  changes.LaunchIfWanted(call);
}

template void StepByRow(Call&, const Step<float>&, std::vector<Listing>);
template void StepByRow(Call&, const Step<double>&, std::vector<Listing>);

}  // namespace jk::cuda
