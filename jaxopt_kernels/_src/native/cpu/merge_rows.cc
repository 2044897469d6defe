// Sums the rows that share an id. Returns ascending distinct ids with their sums, followed by zero
// rows whose id is the option num_rows. Ids outside the table are padding.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "handler.h"

namespace jk {
namespace {

struct Entry {
  int32_t id;
  int64_t position;
};

// A radix sort. It is stable, so each id's rows are summed in the order they came in.
std::vector<Entry> SortedEntries(const int32_t* ids, int64_t count, int64_t num_rows) {
  constexpr int kBits = 11, kDigits = 1 << kBits;
  std::vector<Entry> entries;
  entries.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    if (ids[i] >= 0 && ids[i] < num_rows) entries.push_back({ids[i], i});
  }
  std::vector<Entry> sorted(entries.size());
  for (int shift = 0; shift < 31 && (num_rows >> shift) > 0; shift += kBits) {
    auto digit = [shift](const Entry& entry) { return (entry.id >> shift) % kDigits; };
    std::array<int64_t, kDigits + 1> next = {};
    for (const Entry& entry : entries) ++next[digit(entry) + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (const Entry& entry : entries) sorted[next[digit(entry)]++] = entry;
    entries.swap(sorted);
  }
  return entries;
}

template <typename T>
void Merge(Call& call, const int32_t* ids, int64_t count) {
  const int64_t num_rows = call.Option("num_rows"), row_size = call.NextRowSize();
  call.Require(call.NextRows() == count, "values must hold one row for each id");
  const int64_t size = call.NextSize();
  const T* rows = call.Input<T>(size);
  int32_t* distinct = call.Output<int32_t>(count);
  T* sums = call.Output<T>(size);
  if (call.Mismatched()) return;

  const std::vector<Entry> entries = SortedEntries(ids, count, num_rows);
  std::vector<size_t> starts(count + 1, entries.size());
  std::fill_n(distinct, count, num_rows);
  for (size_t i = 0, row = 0; i < entries.size(); ++i) {
    if (i > 0 && entries[i].id == entries[i - 1].id) continue;
    distinct[row] = entries[i].id;
    starts[row++] = i;
  }
  ForEachRow(call.pool, count, row_size, [&](int64_t row) {
    T* __restrict sum = sums + row * row_size;
    std::fill_n(sum, row_size, 0);
    for (size_t i = starts[row]; i < starts[row + 1]; ++i) {
      const T* __restrict term = rows + entries[i].position * row_size;
      for (int64_t k = 0; k < row_size; ++k) sum[k] += term[k];
    }
  });
}

void MergeRows(Call& call) {
  const int64_t count = call.NextSize();
  const int32_t* ids = call.Input<int32_t>(count);
  call.NextDtype() == ffi::F64 ? Merge<double>(call, ids, count) : Merge<float>(call, ids, count);
}

}  // namespace
}  // namespace jk

JK_EXPORT(jk_merge_rows, jk::MergeRows);
