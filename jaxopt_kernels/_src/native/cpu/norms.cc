// One read of every operand: whether all are finite, or the sum of their squares.
#include <cmath>
#include <numeric>
#include <vector>

#include "handler.h"

namespace jk {
namespace {

struct Arrays {
  std::vector<Floats> arrays;
  std::vector<Chunk> chunks;
  int64_t elements = 0;

  explicit Arrays(Call& call) {
    while (call.HasNext()) {
      arrays.push_back(call.AnyFloats(call.NextSize()));
      AppendChunks(arrays.size() - 1, arrays.back().size, chunks);
      elements += arrays.back().size;
    }
  }

  // Calls read(chunk's index, its first element, its size). From the end, so that a step which
  // follows finds the first arrays in the caches.
  template <typename Read>
  void ForEachChunk(Call& call, const Read& read) const {
    call.Run(chunks.size(), elements, [&](size_t task) {
      const size_t i = chunks.size() - 1 - task;
      arrays[chunks[i].leaf].AsStored(
          [&](auto* x) { read(i, x + chunks[i].begin, chunks[i].size); });
    });
  }
};

// One core reads memory faster from several places at once than from one.
constexpr int64_t kStreams = 4, kBlock = 128;

// Calls read(first element, size) for blocks that cover the array.
template <typename Stored, typename Read>
void ForEachBlock(const Stored* x, int64_t size, const Read& read) {
  const int64_t stream = size / (kStreams * kBlock) * kBlock;
  for (int64_t at = 0; at < stream; at += kBlock) {
    for (int64_t k = 0; k < kStreams; ++k) read(x + k * stream + at, kBlock);
  }
  read(x + kStreams * stream, size - kStreams * stream);
}

// An inf or a NaN has every bit of its exponent set.
template <typename Stored>
bool AreFinite(const Stored* array, int64_t count) {
  using Wide = std::conditional_t<sizeof(Stored) == 8, uint64_t, uint32_t>;
  using Bits = std::conditional_t<sizeof(Stored) == 2, uint16_t, Wide>;
  const Bits exponent = BitCast<Bits>(Narrow<Stored>(INFINITY));
  Bits found = 0;
  ForEachBlock(array, count, [&](const Stored* x, int64_t size) {
    for (int64_t i = 0; i < size; ++i) found |= (BitCast<Bits>(x[i]) & exponent) == exponent;
  });
  return !found;
}

void AllFinite(Call& call) {
  const Arrays arrays(call);
  bool* result = call.Output<bool>(1);
  if (call.Mismatched()) return;

  std::atomic<bool> finite{true};
  arrays.ForEachChunk(call, [&](size_t, const auto* x, int64_t size) {
    if (finite && !AreFinite(x, size)) finite = false;
  });
  *result = finite;
}

template <typename T, typename Stored>
double ScaledSquares(const Stored* array, int64_t count, T scale) {
  double totals[kLanes] = {};
  ForEachBlock(array, count, [&](const Stored* x, int64_t size) {
    T sums[kLanes] = {};
    ForEachLane(size, [&, x, scale](int64_t i, int lane) {
      const T scaled = T(Widen(x[i])) * scale;
      sums[lane] += scaled * scaled;
    });
    ForEach(kLanes, [&](int64_t lane) { totals[lane] += sums[lane]; });
  });
  return SumOfLanes(totals);
}

// The result is Σx², which may overflow, and Σ(shrink·x)², which does not.
template <typename T>
void SumSquaresIn(Call& call) {
  const Arrays arrays(call);
  const T shrink = call.Number("shrink");
  T* result = call.Output<T>(2);
  if (call.Mismatched()) return;

  std::vector<double> plain(arrays.chunks.size()), shrunk(plain.size());
  arrays.ForEachChunk(call, [&](size_t i, const auto* x, int64_t size) {
    plain[i] = ScaledSquares<T>(x, size, 1);
    shrunk[i] = std::isinf(plain[i]) ? ScaledSquares(x, size, shrink) : plain[i] * shrink * shrink;
  });
  result[0] = std::accumulate(plain.begin(), plain.end(), 0.0);
  result[1] = std::accumulate(shrunk.begin(), shrunk.end(), 0.0);
}

void SumSquares(Call& call) {
  call.IsDouble() ? SumSquaresIn<double>(call) : SumSquaresIn<float>(call);
}

}  // namespace
}  // namespace jk

JK_EXPORT(jk_all_finite, jk::AllFinite);
JK_EXPORT(jk_sum_squares, jk::SumSquares);
