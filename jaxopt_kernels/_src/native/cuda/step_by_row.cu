// Adagrad with one sum of squares for each row. A row's threads, its lanes, are in one block.
#include "../math/adagrad.h"
#include "steps.h"

namespace jk::cuda {
namespace {

// As many as the row has packs, and a power of two.
JK_PORTABLE int LanesOf(const Listing& table) {
  int lanes = 1;
  while (lanes < kThreads && lanes * (table.packs ? kPackSize : 1) < table.row_size) lanes *= 2;
  return lanes;
}

template <typename T>
struct ByRow {
  struct Shared {
    T squares[kThreads], scales[kThreads];
    T gradients[kPackSize][kThreads];  // Each lane's first pack, which is then summed only once.
  };
  Plan<T, Listing> plan;
  Adagrad<T> stand_in;

  JK_DEVICE void operator()(int block, Shared& shared) const {
    const Share share = plan.grid.Find(block);
    const Listing& table = plan.covers[share.leaf];
    const int at_once = kThreads / LanesOf(table);
    const Range positions = share.Of(table.positions, at_once);
    WithWidth<T>(table.packs, [&](auto width) {
      for (int64_t first = positions.begin; first < positions.end; first += at_once) {
        StepRows<decltype(width)::value>(share.leaf, {first, positions.end}, shared);
      }
    });
  }

  template <int V>
  JK_DEVICE void StepRows(int index, Range positions, Shared& shared) const {
    const Listing& table = plan.covers[index];
    const LeafArrays& arrays = plan.leaves[index];
    const BlockLeaf<T> leaf(plan, index);
    const Adagrad<T> rule = LookUpAll(stand_in, plan.numbers);
    const int lanes = LanesOf(table);
    auto row_of = [&](int thread) {
      const int64_t position = positions.begin + thread / lanes;
      return position < positions.end ? table.Row(position) : -1;
    };
    auto for_each_pack = [&](int thread, const auto& visit) {
      const int64_t row = row_of(thread), position = positions.begin + thread / lanes;
      JK_UNROLL_BY(1)
      for (int64_t column = thread % lanes * V; row >= 0 && column < table.row_size;
           column += lanes * V) {
        visit(row * table.row_size + column, column < lanes * V,
              [&] { return table.Sum<T, V>(position, column); });
      }
    };

    if (plan.IsSkipped()) {
      return EachThread([&](int thread) {
        for_each_pack(thread, [&](int64_t at, bool, const auto&) {
          if (arrays.change) StorePack(arrays.change, at, Pack<T, V>{});
        });
      });
    }
    EachThread([&](int thread) {
      T squares = 0;
      for_each_pack(thread, [&](int64_t at, bool is_first, const auto& gradient) {
        const auto values = leaf.template Read<V, 0>(at, arrays.Has(kDecays), [&] {
          const Pack<T, V> g = gradient();
          if (is_first) ForEachIndex<V>([&](int e) { shared.gradients[e][thread] = g[e]; });
          return g;
        });
        ForEachIndex<V>([&](int e) { squares += rule.Square(leaf.At(values, e)); });
      });
      shared.squares[thread] = squares;
    });
    EachThread([&](int thread) {
      const int64_t row = thread % lanes ? -1 : row_of(thread);
      if (row < 0) return;
      T squares = 0;
      for (int lane = 0; lane < lanes; ++lane) squares += shared.squares[thread + lane];
      Pack<T, 1> s = LoadPack<T, 1, kSlot>(arrays.slots[0], row);
      s[0] += squares / table.row_size;
      leaf.WriteSlot(0, row, row * table.row_size, s);
      shared.scales[thread / lanes] = rule.root.Scaled(1, s[0]);
    });
    if (!leaf.moves()) return;
    EachThread([&](int thread) {
      for_each_pack(thread, [&](int64_t at, bool is_first, const auto& gradient) {
        const auto values = leaf.template Read<V, 0>(at, true, [&] {
          if (!is_first) return gradient();
          Pack<T, V> g;
          ForEachIndex<V>([&](int e) { g[e] = shared.gradients[e][thread]; });
          return g;
        });
        Pack<T, V> change;
        ForEachIndex<V>([&](int e) {
          change[e] = rule.ChangeInRow(leaf.At(values, e), shared.scales[thread / lanes]);
        });
        leaf.Move(at, values.p, change);
      });
    });
  }
};

}  // namespace

template <typename T>
void StepByRow(Call& call, const Step<T>& step, std::vector<Listing> listings) {
  SumTiles<T>(call, listings);
  ByRow<T> kernel{{call, step, listings}, Adagrad<T>(call)};
  for (size_t i = 0; i < listings.size(); ++i) {
    const Listing& table = kernel.plan.covers[i];
    kernel.plan.grid.Add(table.row_size ? table.positions : 0, kThreads / LanesOf(table));
  }
  call.Launch(static_cast<int>(listings.size()), Conclude<T>(call, step));
  call.Launch(kernel.plan.grid.blocks(), kernel);
}

template void StepByRow(Call&, const Step<float>&, std::vector<Listing>);
template void StepByRow(Call&, const Step<double>&, std::vector<Listing>);

}  // namespace jk::cuda
