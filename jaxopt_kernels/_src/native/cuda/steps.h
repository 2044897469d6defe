// What optimizers.cu and step_by_row.cu share.
#pragma once

#include "../math/adam.h"
#include "storage.h"

namespace jk::cuda {

// Writes a step's summary: each leaf's trust ratio, its sums, or 1. It has one block for each leaf.
template <typename T>
struct Conclude {
  using Shared = BlockSums<double, 2>;
  TrustRatio<T> stand_in;
  T skip;
  const T *numbers, *total_sums;
  const double* partials = nullptr;
  Grid measured;
  bool gives_sums, has_ratio[kMaxLeaves] = {};
  T *summary, *ratios[kMaxLeaves] = {};

  Conclude(Call& call, const Step<T>& step)
      : stand_in(call),
        skip(step.skip),
        numbers(call.Numbers<T>()),
        total_sums(step.total_sums),
        gives_sums(step.phase == kMeasure),
        summary(step.summary) {
    for (size_t i = 0; i < step.leaves.size(); ++i) ratios[i] = step.leaves[i].ratio;
  }

  JK_DEVICE void operator()(int leaf, Shared& shared) const {
    const bool has_sums = has_ratio[leaf] && LookUp(skip, numbers) == 0;
    if (has_sums && !total_sums) shared.Collect(partials, measured.BlocksOf(leaf));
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

template <typename T>
void StepByRow(Call& call, const Step<T>& step, std::vector<Listing> listings);

}  // namespace jk::cuda
