// The rows of a sparse array before those that share an id are summed. See rows/terms.py.
//
// Operands: [ids], values, [sources], [weights]
#pragma once

#include "arguments.h"

namespace jk {

enum TermFlags : int64_t { kHasIds = 1, kHasSources = 2, kHasWeights = 4 };

// Term i is weights[i]·values[sources[i]], and belongs to row ids[i]. Without ids or sources, each
// is i. An id beyond the last term only lists its row, and one outside the table is padding.
struct Terms {
  int64_t num_rows = 0, row_size = 0, id_count = 0, count = 0, value_rows = 0;
  const int32_t *ids = nullptr, *sources = nullptr;
  const float* weights = nullptr;
  Floats values;
  bool has_ids = false;

  Terms() = default;

  Terms(Arguments& call, int64_t flags, int64_t num_rows)
      : num_rows(num_rows), id_count(num_rows), has_ids(flags & kHasIds) {
    if (has_ids) ids = call.Input<int32_t>(id_count = call.NextSize());
    count = value_rows = call.NextRows(), row_size = call.NextRowSize();
    values = call.AnyFloats(call.NextSize());
    if (flags & kHasSources) sources = call.Input<int32_t>(count = call.NextSize());
    if (flags & kHasWeights) weights = call.Input<float>(count);
    call.Require(num_rows >= 0 && std::max({num_rows, id_count, count}) <= INT32_MAX,
                 "there are too many rows or ids");
  }

  // The row of `values` that term i reads, or -1.
  int64_t Source(int64_t i) const {
    const int64_t source = i >= count ? -1 : sources ? sources[i] : i;
    return source >= 0 && source < value_rows ? source : -1;
  }
};

}  // namespace jk
