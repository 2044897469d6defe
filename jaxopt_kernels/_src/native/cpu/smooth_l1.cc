// The summed smooth L1 loss and its gradient. Operands: predictions and targets in one format.
// Numbers: beta, and for the gradient the cotangent of the sum.
#include <cmath>
#include <numeric>
#include <vector>

#include "channels.h"

namespace jk {
namespace {

void SmoothL1Sum(Call& call) {
  const Floats predictions = call.AnyFloats(call.NextSize());
  const int64_t size = predictions.size;
  const Floats targets = call.Input(predictions.dtype, size);
  predictions.AsStored([&](auto* x) {
    using T = decltype(Widen(*x));
    const T width = call.Number("beta");
    T* result = call.Output<T>(1);
    if (call.Mismatched()) return;

    std::vector<double> sums(CeilDivide(size, kChunkSize));
    call.Run(sums.size(), size, [&](int64_t chunk) {
      const int64_t at = chunk * kChunkSize;
      const auto *a = x + at, *b = static_cast<decltype(x)>(targets.data) + at;
      double lanes[kLanes] = {};
      ForEachLane(std::min(kChunkSize, size - at), [&, a, b, beta = width](int64_t i, int lane) {
        const T d = std::abs(Widen(a[i]) - Widen(b[i])), quadratic = d / 2 * (d / beta);
        lanes[lane] += d < beta ? quadratic : d - beta / 2;
      });
      sums[chunk] = SumOfLanes(lanes);
    });
    *result = std::accumulate(sums.begin(), sums.end(), 0.0);
  });
}

void SmoothL1Grad(Call& call) {
  const Channels elements(call);
  const Floats predictions = call.AnyFloats(elements.size());
  const Floats targets = call.Input(predictions.dtype, predictions.size);
  predictions.AsStored([&](auto* x) {
    using Stored = Pointee<decltype(x)>;
    using T = decltype(Widen(*x));
    const T beta = call.Number("beta"), factor = call.Number("cotangent");
    const Floats result = call.Output(predictions.dtype, predictions.size);
    if (call.Mismatched()) return;

    const Stored* y = static_cast<Stored*>(targets.data);
    elements.Map(static_cast<Stored*>(result.data), [=](int64_t i, int64_t) {
      const T d = Widen(x[i]) - Widen(y[i]), linear = d / beta, sign = d > 0 ? 1 : d < 0 ? -1 : d;
      return Narrow<Stored>(factor * (std::abs(d) < beta ? linear : sign));
    });
  });
}

JK_EXPORT(jk_smooth_l1_sum, SmoothL1Sum);
JK_EXPORT(jk_smooth_l1_grad, SmoothL1Grad);

}  // namespace
}  // namespace jk
