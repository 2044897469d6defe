// Sums of the terms that share an id: the sums themselves, or only their norm.
#include <cmath>

#include "groups.h"

namespace jk {
namespace {

// Returns ascending distinct ids with their sums, followed by zero rows whose id is `num_rows`.
template <typename T>
void Merge(Call& call, const Terms& terms) {
  const int64_t size = std::min(terms.id_count, terms.num_rows), row_size = terms.row_size;
  int32_t* distinct = call.Output<int32_t>(size);
  T* sums = call.Output<T>(size * row_size);
  if (call.Mismatched()) return;

  GroupedTables grouped(call, {terms});
  const Groups& groups = grouped.tables[0];
  for (int64_t i = 0; i < size; ++i)
    distinct[i] = i < groups.size() ? groups.Id(i) : terms.num_rows;
  T* padding = sums + groups.size() * row_size;
  AppendChunks(/*leaf=*/1, (size - groups.size()) * row_size, grouped.chunks);
  call.Run(grouped.chunks.size(), grouped.work, [&](size_t task) {
    const Chunk& chunk = grouped.chunks[task];
    if (chunk.leaf) return void(std::fill_n(padding + chunk.begin, chunk.size, 0));
    for (int64_t i = chunk.begin; i < chunk.begin + chunk.size; ++i) {
      groups.Sum(i, sums + i * row_size);
    }
  });
}

void MergeRows(Call& call) {
  const Terms terms(call, 0);
  terms.values.dtype == ffi::F64 ? Merge<double>(call, terms) : Merge<float>(call, terms);
}

template <typename T>
double ScaledSquares(const Groups& groups, const Chunk& chunk, int64_t row_size, T scale) {
  std::vector<T> row(row_size);
  double totals[kLanes] = {};
  for (int64_t i = chunk.begin; i < chunk.begin + chunk.size; ++i) {
    groups.Sum(i, row.data());
    T sums[kLanes] = {};
    ForEachLane(row_size, [&, x = row.data(), scale](int64_t k, int lane) {
      sums[lane] += (x[k] * scale) * (x[k] * scale);
    });
    ForEach(kLanes, [&](int64_t lane) { totals[lane] += sums[lane]; });
  }
  return SumOfLanes(totals);
}

// What jk_sum_squares gives for the merged rows of several tables, which are never written.
template <typename T>
void MergedSquaresIn(Call& call) {
  std::vector<Terms> terms;
  for (size_t i = 0; i < Terms::CountIn(call); ++i) terms.emplace_back(call, i);
  const T shrink = call.Number("shrink");
  T* result = call.Output<T>(2);
  if (call.Mismatched()) return;

  const GroupedTables grouped(call, terms);
  std::vector<double> plain(grouped.chunks.size()), shrunk(plain.size());
  grouped.ForEachChunk(call, [&](size_t i, const Chunk& chunk, const Groups& groups) {
    for (const T scale : {T(1), shrink}) {
      const double sum = ScaledSquares(groups, chunk, terms[chunk.leaf].row_size, scale);
      if (scale == 1) plain[i] = sum;
      shrunk[i] = scale == 1 ? sum * shrink * shrink : sum;
      if (!std::isinf(sum)) break;
    }
  });
  result[0] = std::accumulate(plain.begin(), plain.end(), 0.0);
  result[1] = std::accumulate(shrunk.begin(), shrunk.end(), 0.0);
}

void MergedSquares(Call& call) {
  call.IsDouble() ? MergedSquaresIn<double>(call) : MergedSquaresIn<float>(call);
}

}  // namespace
}  // namespace jk

JK_EXPORT(jk_merge_rows, jk::MergeRows);
JK_EXPORT(jk_merged_squares, jk::MergedSquares);
