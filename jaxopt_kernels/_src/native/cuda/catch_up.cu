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

template <typename T>
struct Idle {
  using Shared = BlockSums<T, kProducts>;
  Plan<T, Listing> plan;
  History<T> history;
  double* partials = nullptr;
  const int32_t* row_steps[kMaxLeaves] = {};

  JK_DEVICE void operator()(int block, Shared& shared) const {
    if (plan.IsSkipped()) return;
    const Share share = plan.grid.Find(block);
    const Listing& table = plan.covers[share.leaf];
    const BlockLeaf<T> leaf(plan, share.leaf);
    const T eps = LookUp(history.eps, plan.numbers);
    shared.Gather([&](int thread, T* sums) {
      table.ForEachPlace<T>(
          share, thread, [&](auto width, int64_t position, int64_t row, int64_t column) {
            constexpr int V = decltype(width)::value;
            const int64_t at = row * table.row_size + column;
            const uint32_t last = row_steps[share.leaf][row];
            const bool is_behind = last != uint32_t(history.steps[0]);
            if (!is_behind && !history.Measures()) return;
            const Missed<T> missed(last, history.steps[0], history.horizon,
                                   table.HasTerm(position));
            const T* passage = history.passages + share.leaf * history.size + missed.place;
            auto values =
                leaf.template Read<V, kMaxSlots>(at, history.Moves(), [] { return Pack<T, V>{}; });
            Pack<T, V> change = history.Has(kIsAdam) ? Adam(passage, eps, values, sums)
                                                     : FadeAndCoast(passage, values);
            if (!is_behind) return;
            leaf.WriteSlots(at, values);
            ForEachIndex<V>([&](int e) { change[e] = missed.Settle(change[e]); });
            if (history.Moves()) leaf.Move(at, values.p, change);
          });
    });
    if (history.Measures()) shared.Leave(partials, block);
  }

  // Each advances the slots, and gives the parameter's change.
  template <int V>
  JK_DEVICE Pack<T, V> Adam(const T* passage, T eps, Values<T, V, kMaxSlots>& values,
                            T* sums) const {
    const auto idle = ReadPassage<AdamIdling<T>>(passage, history.horizon);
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
  JK_DEVICE Pack<T, V> FadeAndCoast(const T* passage, Values<T, V, kMaxSlots>& values) const {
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

// A row may span blocks, which all read its step. So that is set in a later launch, whose last
// blocks add up each leaf's products.
template <typename T>
struct Stamp {
  using Shared = BlockSums<double, kProducts>;
  T skip;
  const T* numbers;
  const int32_t* steps;
  const double* partials;  // Null if nothing was measured.
  T* summary;
  Grid measured, grid = {};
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
    shared.Collect(partials, partials && !skipped ? measured.BlocksOf(leaf) : Range{0, 0});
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

  Idle<T> idle{{call, given, listings}, given.history};
  Grid& grid = idle.plan.grid;
  for (const Listing& table : listings) grid.Add(table.size(), kRowShare);
  if (idle.history.Measures()) idle.partials = call.Scratch<double>(kProducts * grid.blocks());

  Stamp<T> stamp{given.skip,    call.Numbers<T>(), given.history.steps,
                 idle.partials, given.products,    grid};
  for (size_t i = 0; i < listings.size(); ++i) {
    idle.row_steps[i] = stamp.row_steps[i] = given.row_steps[i];
    stamp.tables[i] = listings[i];
    stamp.grid.Add(listings[i].positions, kThreads);
    if (!idle.history.Has(kCoasts)) continue;
    LeafArrays& leaf = idle.plan.leaves[i];
    std::swap(leaf.slots[given.slot_count - 1], leaf.slots[kVelocity]);
  }
  call.Launch(grid.blocks(), idle);
  call.Launch(stamp.grid.blocks() + static_cast<int>(listings.size()), stamp);
}

JK_EXPORT(jk_catch_up, ByPrecision<CatchUp<float>, CatchUp<double>>);

}  // namespace
}  // namespace jk::cuda
