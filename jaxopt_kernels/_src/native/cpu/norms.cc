// One read of many arrays, or of the merged rows of many tables: whether all are finite, or the sum
// of their squares.
#include <cmath>

#include "groups.h"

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

// A chunk's Σx², which may overflow, and Σ(shrink·x)², which does not.
struct Squares {
  double plain = 0, shrunk = 0;
};

// blocks(read) calls read(first element, size) for blocks that cover the chunk.
template <typename T, typename Blocks>
Squares SquaresOf(T shrink, const Blocks& blocks) {
  auto scaled_by = [&](T scale) {
    double totals[kLanes] = {};
    blocks([&](const auto* x, int64_t size) {
      T sums[kLanes] = {};
      ForEachLane(size, [&, x, scale](int64_t i, int lane) {
        const T scaled = T(Widen(x[i])) * scale;
        sums[lane] += scaled * scaled;
      });
      ForEach(kLanes, [&](int64_t lane) { totals[lane] += sums[lane]; });
    });
    return SumOfLanes(totals);
  };
  const double plain = scaled_by(1);
  return {plain, std::isinf(plain) ? scaled_by(shrink) : plain * shrink * shrink};
}

template <typename T>
void AddUp(const std::vector<Squares>& chunks, T* result) {
  Squares total;
  for (const Squares& chunk : chunks) total.plain += chunk.plain, total.shrunk += chunk.shrunk;
  result[0] = total.plain, result[1] = total.shrunk;
}

template <typename T>
void SumSquares(Call& call) {
  const Arrays arrays(call);
  const T shrink = call.Number("shrink");
  T* result = call.Output<T>(2);
  if (call.Mismatched()) return;

  std::vector<Squares> found(arrays.chunks.size());
  arrays.ForEachChunk(call, [&](size_t i, const auto* x, int64_t size) {
    found[i] = SquaresOf(shrink, [&](const auto& read) { ForEachBlock(x, size, read); });
  });
  AddUp(found, result);
}

// The merged rows are never written.
template <typename T>
void MergedSquares(Call& call) {
  std::vector<Terms> terms;
  for (size_t i = 0; i < Terms::CountIn(call); ++i) terms.emplace_back(call, i);
  const T shrink = call.Number("shrink");
  T* result = call.Output<T>(2);
  if (call.Mismatched()) return;

  const GroupedTables grouped(call, terms);
  std::vector<Squares> found(grouped.chunks.size());
  grouped.ForEachChunk(call, [&](size_t i, const Chunk& chunk, const Groups& groups) {
    std::vector<T> row(terms[chunk.leaf].row_size);
    found[i] = SquaresOf(shrink, [&](const auto& read) {
      for (int64_t group = chunk.begin; group < chunk.begin + chunk.size; ++group) {
        groups.Sum(group, row.data());
        read(row.data(), row.size());
      }
    });
  });
  AddUp(found, result);
}

JK_EXPORT(jk_all_finite, AllFinite);
JK_EXPORT(jk_sum_squares, ByPrecision<SumSquares<float>, SumSquares<double>>);
JK_EXPORT(jk_merged_squares, ByPrecision<MergedSquares<float>, MergedSquares<double>>);

}  // namespace
}  // namespace jk
