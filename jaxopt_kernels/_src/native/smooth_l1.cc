// The sum of the smooth L1 loss. Operands: predictions and targets in one format, then beta.
#include <cmath>
#include <numeric>
#include <vector>

#include "handler.h"

namespace jk {
namespace {

void SmoothL1Sum(Call& call) {
  const Floats predictions = call.AnyFloats(call.NextSize());
  const int64_t size = predictions.size;
  const Floats targets = call.Input(predictions.dtype, size);
  predictions.AsStored([&](auto* x) {
    using T = decltype(Widen(*x));
    const T* width = call.Input<T>(1);
    T* result = call.Output<T>(1);
    if (call.Mismatched()) return;

    std::vector<double> sums(CeilDivide(size, kChunkSize));
    call.Run(sums.size(), size, [&](int64_t chunk) {
      const int64_t at = chunk * kChunkSize;
      const auto *a = x + at, *b = static_cast<decltype(x)>(targets.data) + at;
      double lanes[kLanes] = {};
      ForEachLane(std::min(kChunkSize, size - at), [&, a, b, beta = *width](int64_t i, int lane) {
        const T d = std::abs(Widen(a[i]) - Widen(b[i])), quadratic = d / 2 * (d / beta);
        lanes[lane] += d < beta ? quadratic : d - beta / 2;
      });
      sums[chunk] = SumOfLanes(lanes);
    });
    *result = std::accumulate(sums.begin(), sums.end(), 0.0);
  });
}

}  // namespace
}  // namespace jk

JK_EXPORT(jk_smooth_l1_sum, jk::SmoothL1Sum);
