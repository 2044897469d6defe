// Sums the rows that share an id. Returns ascending distinct ids with their sums, followed by zero
// rows whose id is num_rows. Ids outside the table are padding.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "../ffi/operands.h"
#include "parallel.h"

namespace jk {
namespace {

using Ids = ffi::BufferR1<ffi::S32>;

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
void Merge(ffi::ThreadPool& pool, int64_t num_rows, Ids ids, ffi::AnyBuffer values,
           int32_t* distinct, T* sums) {
  const int64_t count = ids.element_count(), row_size = RowSize(values);
  const std::vector<Entry> entries = SortedEntries(ids.typed_data(), count, num_rows);
  std::vector<size_t> starts(count + 1, entries.size());
  std::fill_n(distinct, count, num_rows);
  for (size_t i = 0, row = 0; i < entries.size(); ++i) {
    if (i > 0 && entries[i].id == entries[i - 1].id) continue;
    distinct[row] = entries[i].id;
    starts[row++] = i;
  }
  ForEachRow(pool, count, row_size, [&, rows = values.typed_data<T>()](int64_t row) {
    T* __restrict sum = sums + row * row_size;
    std::fill_n(sum, row_size, 0);
    for (size_t i = starts[row]; i < starts[row + 1]; ++i) {
      const T* __restrict term = rows + entries[i].position * row_size;
      for (int64_t k = 0; k < row_size; ++k) sum[k] += term[k];
    }
  });
}

ffi::Error MergeRows(ffi::ThreadPool pool, int64_t num_rows, Ids ids, ffi::AnyBuffer values,
                     ffi::Result<Ids> distinct, ffi::Result<ffi::AnyBuffer> sums) {
  const size_t count = ids.element_count();
  if (distinct->element_count() != count || !HoldsRowsOf(values, count, *sums) ||
      !HoldsRowsOf(*sums, count, values)) {
    return ffi::Error::InvalidArgument("operands and results must hold one row for each id");
  }
  if (values.element_type() == ffi::F32) {
    Merge(pool, num_rows, ids, values, distinct->typed_data(), sums->typed_data<float>());
  } else if (values.element_type() == ffi::F64) {
    Merge(pool, num_rows, ids, values, distinct->typed_data(), sums->typed_data<double>());
  } else {
    return ffi::Error::InvalidArgument("values must be float32 or float64");
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jk

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jk_merge_rows, jk::MergeRows,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<int64_t>("num_rows")
                                  .Arg<jk::Ids>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Ret<jk::Ids>()
                                  .Ret<xla::ffi::AnyBuffer>());
#pragma GCC visibility pop
