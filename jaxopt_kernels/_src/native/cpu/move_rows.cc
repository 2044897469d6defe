// Copies rows of any dtype out of a table, or into it. Ids outside the table are padding.
#include <cstring>

#include "groups.h"

namespace jk {
namespace {

// Rows lie anywhere in the table, so each is a cache miss unless it is asked for this early.
constexpr int64_t kPrefetchRows = 24;
constexpr int64_t kPrefetchBytes = 512;

// The first two operands: a table, and the ids of some of its rows.
struct ListedRows {
  int64_t rows, row_size;
  Floats table;
  int64_t count;
  const int32_t* ids;

  explicit ListedRows(Call& call)
      : rows(call.NextRows()),
        row_size(call.NextRowSize()),
        table(call.Input(call.NextDtype(), call.NextSize())),
        count(call.NextSize()),
        ids(call.Input<int32_t>(count)) {}

  // Calls copy(table's row or null for padding, block's row, bytes in a row) for each id.
  template <typename Copy>
  void ForEach(Call& call, const Floats& block, const Copy& copy) const {
    if (call.Mismatched()) return;
    const int64_t bytes = row_size * ffi::ByteWidth(table.dtype);
    auto row = [&](int64_t i) -> char* {
      const bool listed = i < count && ids[i] >= 0 && ids[i] < rows;
      return listed ? static_cast<char*>(table.data) + ids[i] * bytes : nullptr;
    };
    ForEachRow(call.pool, count, row_size, [&](int64_t i) {
      if (const char* ahead = row(i + kPrefetchRows)) {
        for (int64_t at = 0; at < std::min(bytes, kPrefetchBytes); at += kCacheLine) {
          __builtin_prefetch(ahead + at, /*rw=*/0, /*locality=*/2);
        }
      }
      copy(row(i), static_cast<char*>(block.data) + i * bytes, bytes);
    });
  }
};

void TakeRows(Call& call) {
  const ListedRows listed(call);
  const Floats block = call.Output(listed.table.dtype, listed.count * listed.row_size);
  listed.ForEach(call, block, [](const char* from, char* to, int64_t bytes) {
    from ? std::memcpy(to, from, bytes) : std::memset(to, 0, bytes);
  });
}

// The ids must be distinct.
void PutRows(Call& call) {
  const ListedRows listed(call);
  const Floats block = call.Input(listed.table.dtype, listed.count * listed.row_size);
  call.Overwrite(listed.table);
  listed.ForEach(call, block, [](char* to, const char* from, int64_t bytes) {
    if (to) std::memcpy(to, from, bytes);
  });
}

}  // namespace
}  // namespace jk

JK_EXPORT(jk_take_rows, jk::TakeRows);
JK_EXPORT(jk_put_rows, jk::PutRows);
