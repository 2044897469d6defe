// Writes out sums of terms: one for each distinct id, or one for each bag.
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

// A bag's rows of a table are terms whose values are the table, whose sources are the looked-up
// ids, and whose ids are the bags. Without those, bags are equally long runs.
template <typename T>
void Pool(Call& call, const Terms& terms) {
  const int64_t bags = terms.num_rows, row_size = terms.row_size;
  T* pooled = call.Output<T>(bags * row_size);
  call.Require(terms.has_ids || !bags || terms.count % bags == 0, "the ids do not fill the bags");
  if (call.Mismatched() || !bags || !row_size) return;

  if (terms.has_ids) {
    std::fill_n(pooled, bags * row_size, 0);
    const GroupedTables grouped(call, {terms});
    return grouped.ForEachChunk(call, [&](size_t, const Chunk& chunk, const Groups& groups) {
      for (int64_t i = chunk.begin; i < chunk.begin + chunk.size; ++i) {
        groups.Sum(i, pooled + groups.Id(i) * row_size);
      }
    });
  }
  const TermList list{terms, nullptr, terms.count, call.max_isa};
  const int64_t length = terms.count / bags;
  const int64_t per_task = CeilDivide(kChunkSize, std::max<int64_t>(length, 1) * row_size);
  call.Run(CeilDivide(bags, per_task), terms.count * row_size, [&](int64_t task) {
    for (int64_t bag = task * per_task; bag < std::min((task + 1) * per_task, bags); ++bag) {
      list.Sum(bag * length, (bag + 1) * length, pooled + bag * row_size);
    }
  });
}

void PoolRows(Call& call) {
  const Terms terms(call, 0);
  terms.values.dtype == ffi::F64 ? Pool<double>(call, terms) : Pool<float>(call, terms);
}

JK_EXPORT(jk_merge_rows, MergeRows);
JK_EXPORT(jk_pool_rows, PoolRows);

}  // namespace
}  // namespace jk
