// Batch norm's passes over x, which has at most 32 bits. Vectors over channels are float32.
#include "channels.h"

namespace jk {
namespace {

Floats ReadBatch(Call& call, const Channels& channels) {
  const Floats x = call.AnyFloats(channels.size());
  call.Require(x.dtype != ffi::F64, "x has the wrong dtype or size");
  return x;
}

// From x: the mean as pivot + residual, and the variance.
void Moments(Call& call) {
  const Channels channels(call);
  const Floats batch = ReadBatch(call, channels);
  const int64_t count = channels.count();
  float *pivot = call.Output<float>(count), *residual = call.Output<float>(count);
  float* var = call.Output<float>(count);
  if (call.Mismatched()) return;

  batch.AsUpTo32Bit([&](auto* x) {
    // One pass. No sample lies more than √n deviations from the mean, so measuring from the first
    // one cancels at most a factor n, which double precision has to spare.
    std::vector<double> origins(count);
    for (int64_t c = 0; c < count; ++c) origins[c] = Widen(x[channels.FirstOf(c)]);
    const auto sums = channels.Sum([x, origin = origins.data()](int64_t i, int64_t c) {
      const double offset = Widen(x[i]) - origin[c];
      return Pair<double>{offset, offset * offset};
    });
    const double n = channels.size() / count;
    for (int64_t c = 0; c < count; ++c) {
      const double offset = sums[c].first / n;
      pivot[c] = origins[c] + offset;
      residual[c] = origins[c] - pivot[c] + offset;
      var[c] = std::max(sums[c].second / n - offset * offset, 0.0);
    }
  });
}

// From x, dy and pivot: Σ dy·(x - pivot) and Σ dy.
void CotangentSums(Call& call) {
  const Channels channels(call);
  const Floats batch = ReadBatch(call, channels), upstream = call.Input(batch.dtype, batch.size);
  const int64_t count = channels.count();
  const float* pivot = call.Input<float>(count);
  float *weighted = call.Output<float>(count), *plain = call.Output<float>(count);
  if (call.Mismatched()) return;

  batch.AsUpTo32Bit([&](auto* x) {
    const auto* dy = static_cast<decltype(x)>(upstream.data);
    const auto sums = channels.Sum([=](int64_t i, int64_t c) {
      return Pair<float>{Widen(dy[i]) * (Widen(x[i]) - pivot[c]), Widen(dy[i])};
    });
    for (int64_t c = 0; c < count; ++c) weighted[c] = sums[c].first, plain[c] = sums[c].second;
  });
}

// From x, pivot, gain and shift: (x - pivot)·gain + shift. Given dy and weight, it adds dy·weight.
void Affine(Call& call) {
  const Channels channels(call);
  const Floats batch = ReadBatch(call, channels);
  const int64_t count = channels.count();
  const float *pivot = call.Input<float>(count), *gain = call.Input<float>(count);
  const float* shift = call.Input<float>(count);
  const Floats upstream = call.HasNext() ? call.Input(batch.dtype, batch.size) : Floats();
  const float* weight = upstream.size ? call.Input<float>(count) : nullptr;
  const Floats result = call.Output(batch.dtype, batch.size);
  if (call.Mismatched()) return;

  batch.AsUpTo32Bit([&](auto* x) {
    using Stored = Pointee<decltype(x)>;
    Stored *y = static_cast<Stored*>(result.data), *dy = static_cast<Stored*>(upstream.data);
    auto line = [=](int64_t i, int64_t c) { return (Widen(x[i]) - pivot[c]) * gain[c] + shift[c]; };
    if (weight) {
      channels.Map(y, [=](int64_t i, int64_t c) {
        return Narrow<Stored>(line(i, c) + Widen(dy[i]) * weight[c]);
      });
    } else {
      channels.Map(y, [=](int64_t i, int64_t c) { return Narrow<Stored>(line(i, c)); });
    }
  });
}

JK_EXPORT(jk_channel_moments, Moments);
JK_EXPORT(jk_channel_cotangent_sums, CotangentSums);
JK_EXPORT(jk_channel_affine, Affine);

}  // namespace
}  // namespace jk
