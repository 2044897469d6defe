// Gives each listed row the idle steps that it has missed. See ffi/catch_up.h.
#include "../ffi/catch_up.h"
#include "storage.h"

namespace jk::cuda {
namespace {

// A velocity is moved to this slot: an index known only at run time would keep slots in memory.
constexpr int kVelocity = kMaxSlots - 1;
constexpr int kProducts = kFactors * (kFactors + 1) / 2;

// Calls visit(j, k, its place) for each distinct product of two factors.
template <typename Visit>
JK_DEVICE void ForEachProduct(const Visit& visit) {
  ForEachIndex<kFactors>([&](int j) {
    ForEachIndex<kFactors>([&](int k) {
      if (j <= k) visit(j, k, k * (k + 1) / 2 + j);
    });
  });
}

// The known formats serve Adam alone.
template <typename Formats>
struct Idle {
  using T = typename Formats::Number;
  using Shared = BlockSums<T, kProducts>;
  using Slots = SlotsUpTo<Formats::kIsGeneral ? kMaxSlots : 2>;
  static constexpr int kBlocksPerCore = Formats::kIsGeneral ? 2 : 3;
  Plan<T, Listing> plan;
  History<T> history;
  Partials products;
  const int32_t* row_steps[kMaxLeaves] = {};

  JK_DEVICE void operator()(int block, Shared& shared) const {
    if (plan.IsSkipped()) return;
    const Share share = plan.grid.Find(block);
    const Listing& table = plan.covers[share.leaf];
    const LeafView<Formats, Slots> leaf(plan, share.leaf);
    const T eps = LookUp(history.eps, plan.numbers);
    const uint32_t now = history.steps[0];
    const bool is_adam = !Formats::kIsGeneral || history.Has(kIsAdam);
    shared.Leave(products, share, [&](int thread, T* sums) {
      table.ForEachRow(share, thread, [&](int64_t row, const Run& run) {
        const uint32_t last = row_steps[share.leaf][row];
        if (last == now && !history.Measures()) return;
        const Missed<T> missed(last, now, history.horizon, run.first.row >= 0);
        const T *passage = history.passages + share.leaf * history.size + missed.place,
                *numbers = passage;
        const auto adam =
            is_adam ? ReadPassage<AdamIdling<T>>(numbers, history.horizon) : AdamIdling<T>{};
        WithWidth<Formats>(table.packs, [&](auto width) {
          constexpr int V = decltype(width)::value;
          table.ForEachPlace<Formats, V>(row, thread, [&](Place place, int64_t) {
            auto values =
                leaf.template Read<V>(place, history.Moves(), [&] { return Pack<T, V>{}; });
            Pack<T, V> change =
                is_adam ? Adam(adam, eps, values, sums) : FadeAndCoast(passage, values);
            if (last == now) return;
            ForEachIndex<V>([&](int e) { change[e] = missed.Settle(change[e]); });
            if (history.Moves()) leaf.Move(values, change);
            leaf.WriteSlots(values);
          });
        });
      });
    });
  }

  // Each advances the slots, and gives the parameter's change.
  template <int V>
  JK_DEVICE Pack<T, V> Adam(const AdamIdling<T>& idle, T eps, Values<T, V>& values, T* sums) const {
    Pack<T, V> change;
    ForEachIndex<V>([&](int e) {
      T &m = values.slots[e][0], &v = values.slots[e][1], z[kFactors];
      idle.Factors(values.p[e], m, v, eps, z);
      ForEachProduct([&](int j, int k, int place) { sums[place] += z[j] * z[k]; });
      change[e] = idle.Apply(values.p[e], m, v, eps);
    });
    return change;
  }

  template <int V>
  JK_DEVICE Pack<T, V> FadeAndCoast(const T* passage, Values<T, V>& values) const {
    Pack<T, V> change{};
    if (history.Has(kFades)) {
      const auto idle = ReadPassage<Fading<T>>(passage, history.horizon);
      ForEachIndex<V>([&](int e) {
        T &s = values.slots[e][0], &mean = values.slots[e][1];
        s = idle.Square(s, mean), mean = idle.Mean(mean);
      });
    }
    if (!history.Has(kCoasts)) return change;
    const auto idle = ReadPassage<Coasting<T>>(passage, history.horizon);
    ForEachIndex<V>([&](int e) {
      T& v = values.slots[e][kVelocity];
      change[e] = idle.Change(values.p[e], v);
      v = idle.Velocity(values.p[e], v);
    });
    return change;
  }
};

// A row may span warps, which all read its step. So that is set in a later launch, whose last
// blocks add up each leaf's products.
template <typename T>
struct Stamp {
  using Shared = BlockSums<double, kProducts>;
  T skip;
  const T* numbers;
  const int32_t* steps;
  Partials measured;
  T* summary;
  Grid grid = {};
  Listing tables[kMaxLeaves] = {};
  int32_t* row_steps[kMaxLeaves] = {};

  JK_DEVICE void operator()(int block, Shared& shared) const {
    const bool skipped = LookUp(skip, numbers) != 0;
    if (block >= grid.blocks()) return Summarize(block - grid.blocks(), skipped, shared);
    if (skipped) return;
    const Share share = grid.Find(block);
    const Listing& table = tables[share.leaf];
    const Range positions = share.Of(table.positions, kThreads);
    EachThread([&](int thread) {
      for (int64_t i = positions.begin + thread; i < positions.end; i += kThreads) {
        if (const int64_t row = table.Row(i); row >= 0) row_steps[share.leaf][row] = steps[1];
      }
    });
  }

  JK_DEVICE void Summarize(int leaf, bool skipped, Shared& shared) const {
    shared.Collect(measured, leaf, skipped);
    EachThread([&](int thread) {
      T* products = summary + leaf * kFactors * kFactors;
      ForEachProduct([&](int j, int k, int place) {
        if (thread != place) return;
        products[j * kFactors + k] = products[k * kFactors + j] = static_cast<T>(shared[place]);
      });
    });
  }
};

template <typename T>
void CatchUp(Call& call) {
  const IdleTables<T> given(call);
  call.Require(given.leaves.size() <= kMaxLeaves, "there are too many leaves for one call");
  const std::vector<Listing> listings = ListTables(call, given.AllTerms());
  if (!call.IsReady()) return;

  Plan<T, Listing> plan(call, given, listings);
  Stamp<T> stamp{given.skip, call.Numbers<T>(), given.history.steps, {}, given.products};
  for (size_t i = 0; i < listings.size(); ++i) {
    stamp.row_steps[i] = given.row_steps[i], stamp.tables[i] = listings[i];
    stamp.grid.Add(BlocksFor(listings[i].positions, kThreads));
    stamp.measured.grid.Add(plan.covers[i].Blocks());
    if (!given.history.Has(kCoasts)) continue;
    std::swap(plan.leaves[i].slots[given.slot_count - 1], plan.leaves[i].slots[kVelocity]);
  }
  Grid left = stamp.measured.grid;
  if (given.history.Measures()) {
    stamp.measured.sums = call.Scratch<double>(kProducts * left.blocks());
  }

  auto launch = [&](auto formats) {
    using Kernel = Idle<decltype(formats)>;
    const int blocks = plan.template TakeFrom<decltype(formats), typename Kernel::Slots>(left);
    Kernel idle{plan, given.history, stamp.measured};
    std::copy(given.row_steps.begin(), given.row_steps.end(), idle.row_steps);
    call.Launch(blocks, idle);
  };
  if constexpr (std::is_same_v<T, float>) {
    if (given.history.Has(kIsAdam) && !given.history.Has(kCoasts)) launch(Float32());
  }
  launch(AnyFormats<T>());
  call.Launch(stamp.grid.blocks() + static_cast<int>(listings.size()), stamp);
}

JK_EXPORT(jk_catch_up, ByPrecision<CatchUp<float>, CatchUp<double>>);

}  // namespace
}  // namespace jk::cuda
