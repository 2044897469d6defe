// Copies rows of any dtype out of a table, or into it. Ids outside the table are padding.
#include <cstring>

#include "../ffi/operands.h"
#include "parallel.h"

namespace jk {
namespace {

// Rows lie anywhere in the table, so each is a cache miss unless it is asked for this early.
constexpr int64_t kPrefetchRows = 24;
constexpr int64_t kPrefetchBytes = 512, kCacheLine = 64;

using Ids = ffi::BufferR1<ffi::S32>;

// Calls copy(table's row or null for padding, block's row, bytes in a row) for each id.
template <typename Copy>
ffi::Error ForEachId(ffi::ThreadPool& pool, ffi::AnyBuffer table, Ids ids, ffi::AnyBuffer block,
                     const Copy& copy) {
  const int64_t count = ids.element_count();
  if (!HoldsRowsOf(block, count, table)) {
    return ffi::Error::InvalidArgument("the block must hold one row of the table for each id");
  }
  const int64_t row_size = RowSize(table), bytes = row_size * ffi::ByteWidth(table.element_type());
  auto row = [&, id = ids.typed_data(), rows = table.dimensions()[0]](int64_t i) -> char* {
    const bool listed = i < count && id[i] >= 0 && id[i] < rows;
    return listed ? static_cast<char*>(table.untyped_data()) + id[i] * bytes : nullptr;
  };
  ForEachRow(pool, count, row_size, [&](int64_t i) {
    if (const char* ahead = row(i + kPrefetchRows)) {
      for (int64_t at = 0; at < std::min(bytes, kPrefetchBytes); at += kCacheLine) {
        __builtin_prefetch(ahead + at, /*rw=*/0, /*locality=*/2);
      }
    }
    copy(row(i), static_cast<char*>(block.untyped_data()) + i * bytes, bytes);
  });
  return ffi::Error::Success();
}

ffi::Error TakeRows(ffi::ThreadPool pool, ffi::AnyBuffer table, Ids ids,
                    ffi::Result<ffi::AnyBuffer> block) {
  return ForEachId(pool, table, ids, *block, [](const char* from, char* to, int64_t bytes) {
    from ? std::memcpy(to, from, bytes) : std::memset(to, 0, bytes);
  });
}

// The ids must be distinct.
ffi::Error PutRows(ffi::ThreadPool pool, ffi::AnyBuffer table, Ids ids, ffi::AnyBuffer block,
                   ffi::Result<ffi::AnyBuffer> result) {
  if (table.untyped_data() != result->untyped_data()) {
    return ffi::Error::InvalidArgument("the table is not aliased to the result");
  }
  return ForEachId(pool, *result, ids, block, [](char* to, const char* from, int64_t bytes) {
    if (to) std::memcpy(to, from, bytes);
  });
}

}  // namespace
}  // namespace jk

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jk_take_rows, jk::TakeRows,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<jk::Ids>()
                                  .Ret<xla::ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jk_put_rows, jk::PutRows,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<jk::Ids>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>());
#pragma GCC visibility pop
