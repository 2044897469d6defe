// What a step returns for each leaf: its trust ratio or its sums, and its squared change.
#pragma once

#include "../math/adam.h"
#include "storage.h"

namespace jk::cuda {

// Writes each leaf's trust ratio, its sums, or 1. It has one block for each leaf.
template <typename T>
struct Conclude {
  using Shared = BlockSums<double, 2>;
  TrustRatio<T> stand_in;
  T skip;
  const T *numbers, *total_sums;
  Partials measured;
  bool gives_sums, has_ratio[kMaxLeaves] = {};
  T *summary, *ratios[kMaxLeaves] = {};

  Conclude(Call& call, const Step<T>& step)
      : stand_in(call),
        skip(step.skip),
        numbers(call.Numbers<T>()),
        total_sums(step.total_sums),
        gives_sums(step.phase == kMeasure),
        summary(step.summary) {
    for (size_t i = 0; i < step.leaves.size(); ++i) {
      ratios[i] = step.leaves[i].ratio, has_ratio[i] = step.leaves[i].Has(kHasRatio);
    }
  }

  JK_DEVICE void operator()(int leaf, Shared& shared) const {
    const bool has_sums = has_ratio[leaf] && LookUp(skip, numbers) == 0;
    if (has_sums && !total_sums) shared.Collect(measured, leaf, false);
    EachThread([&](int thread) {
      if (thread) return;
      auto sum = [&](int n) {
        return !has_sums ? 0 : total_sums ? total_sums[2 * leaf + n] : static_cast<T>(shared[n]);
      };
      const T ratio = has_sums ? LookUpAll(stand_in, numbers).Of(sum(0), sum(1)) : 1;
      if (gives_sums) summary[2 * leaf] = sum(0), summary[2 * leaf + 1] = sum(1);
      if (!gives_sums) summary[leaf] = ratio;
      if (ratios[leaf]) *ratios[leaf] = ratio;
    });
  }
};

// Where no leaf has a ratio, each launch that moves leaves writes the ones, and spares Conclude.
template <typename T>
struct Ones {
  T* summary = nullptr;

  JK_DEVICE void Write(int block, const Grid& grid) const {
    if (block || !summary) return;
    EachThread([&](int leaf) {
      if (leaf < grid.leaves()) summary[leaf] = 1;
    });
  }
};

// Adds up each leaf's squared changes. It has one block for each leaf.
template <typename T>
struct SumChanges {
  using Shared = BlockSums<double, 1>;
  T skip;
  const T* numbers;
  T* totals;
  Partials partials;

  // For the blocks that will move the leaves. Construct it before any launch, as it takes scratch.
  SumChanges(Call& call, const Step<T>& step, const Grid& moving)
      : skip(step.skip),
        numbers(call.Numbers<T>()),
        totals(step.squared_changes),
        partials{totals ? call.Scratch<double>(moving.blocks()) : nullptr, moving} {}

  void LaunchIfWanted(Call& call) const { call.Launch(totals ? partials.grid.leaves() : 0, *this); }

  JK_DEVICE void operator()(int leaf, Shared& shared) const {
    shared.Collect(partials, leaf, LookUp(skip, numbers) != 0);
    EachThread([&](int thread) {
      if (!thread) totals[leaf] = static_cast<T>(shared[0]);
    });
  }
};

// A skipped step changes nothing.
template <typename Formats, typename T, typename Cover>
JK_DEVICE void ClearChange(const Plan<T, Cover>& plan, Share share) {
  void* change = plan.leaves[share.leaf].change;
  if (!change) return;
  EachThread([&](int thread) {
    plan.covers[share.leaf].template ForEachPack<Formats>(
        share, thread, [&](auto width, Place place, const auto&, bool) {
          StorePack(change, place.at, Pack<T, decltype(width)::value>{});
        });
  });
}

}  // namespace jk::cuda
