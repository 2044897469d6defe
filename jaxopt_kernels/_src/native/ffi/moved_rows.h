// The operands of taking rows out of a table, or of putting them into it.
//
// Operands: the table, ids, [the block to put, whose ids must be distinct].
// Result: the block that was taken, or the table.
#pragma once

#include "arguments.h"

namespace jk {

struct MovedRows {
  int64_t rows, row_size;
  Floats table;
  int64_t count;
  const int32_t* ids;
  Floats block;

  MovedRows(Arguments& call, bool puts)
      : rows(call.NextRows()),
        row_size(call.NextRowSize()),
        table(call.Input(call.NextDtype(), call.NextSize())),
        count(call.NextSize()),
        ids(call.Input<int32_t>(count)),
        block(puts ? call.Input(table.dtype, count * row_size)
                   : call.Output(table.dtype, count * row_size)) {
    if (puts) call.Overwrite(table);
  }

  int64_t RowBytes() const { return row_size * ffi::ByteWidth(table.dtype); }
};

}  // namespace jk
