// Copies rows of any dtype out of a table, or into it. Ids outside the table are padding.
#include <cstring>

#include "../ffi/moved_rows.h"
#include "groups.h"

namespace jk {
namespace {

// Rows lie anywhere in the table, so each is a cache miss unless it is asked for this early.
constexpr int64_t kPrefetchRows = 24;
constexpr int64_t kPrefetchBytes = 512;

// Calls copy(table's row or null for padding, block's row, bytes in a row) for each id.
template <typename Copy>
void ForEachMovedRow(Call& call, const MovedRows moved, const Copy& copy) {
  if (call.Mismatched()) return;
  const int64_t bytes = moved.RowBytes();
  auto row = [&](int64_t i) -> char* {
    const bool listed = i < moved.count && moved.ids[i] >= 0 && moved.ids[i] < moved.rows;
    return listed ? static_cast<char*>(moved.table.data) + moved.ids[i] * bytes : nullptr;
  };
  ForEachRow(call.pool, moved.count, moved.row_size, [&](int64_t i) {
    if (const char* ahead = row(i + kPrefetchRows)) {
      for (int64_t at = 0; at < std::min(bytes, kPrefetchBytes); at += kCacheLine) {
        __builtin_prefetch(ahead + at, /*rw=*/0, /*locality=*/2);
      }
    }
    copy(row(i), static_cast<char*>(moved.block.data) + i * bytes, bytes);
  });
}

void TakeRows(Call& call) {
  ForEachMovedRow(call, {call, /*puts=*/false}, [](const char* from, char* to, int64_t bytes) {
    from ? std::memcpy(to, from, bytes) : std::memset(to, 0, bytes);
  });
}

void PutRows(Call& call) {
  ForEachMovedRow(call, {call, /*puts=*/true}, [](char* to, const char* from, int64_t bytes) {
    if (to) std::memcpy(to, from, bytes);
  });
}

JK_EXPORT(jk_take_rows, TakeRows);
JK_EXPORT(jk_put_rows, PutRows);

}  // namespace
}  // namespace jk
