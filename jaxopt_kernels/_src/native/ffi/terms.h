// The rows of a sparse array before those that share an id are summed. See rows/terms.py.
//
// Operands: [ids], values, [sources], [weights]
// The option `terms` has four integers for each array: its flags, its number of rows, and the first
// and the number of the columns of `values` that it uses.
#pragma once

#include "arguments.h"

namespace jk {

enum TermFlags : int64_t { kHasIds = 1, kHasSources = 2, kHasWeights = 4 };

// Term i is weights[i]·values[sources[i]], and belongs to row ids[i]. Without ids or sources, each
// is i. An id beyond the last term only lists its row, and one outside the table is padding.
struct Terms {
  int64_t num_rows = 0, row_size = 0, id_count = 0, count = 0, value_rows = 0, stride = 0;
  const int32_t *ids = nullptr, *sources = nullptr;
  const float* weights = nullptr;
  Floats values;  // From the first column that is used.
  bool has_ids = false;

  static size_t CountIn(const Arguments& call) { return call.Options("terms").size() / 4; }

  Terms() = default;

  Terms(Arguments& call, size_t index) {
    call.Require(index < CountIn(call), "the option terms is too short");
    if (call.error().failure()) return;
    const int64_t* layout = call.Options("terms").begin() + 4 * index;
    const int64_t flags = layout[0], first = layout[2];
    id_count = num_rows = layout[1], row_size = layout[3], has_ids = flags & kHasIds;
    if (has_ids) ids = call.Input<int32_t>(id_count = call.NextSize());
    count = value_rows = call.NextRows(), stride = call.NextRowSize();
    values = call.AnyFloats(call.NextSize());
    if (flags & kHasSources) sources = call.Input<int32_t>(count = call.NextSize());
    if (flags & kHasWeights) weights = call.Input<float>(count);
    call.Require(num_rows >= 0 && std::max({num_rows, id_count, count, value_rows}) <= INT32_MAX,
                 "there are too many rows or ids");
    call.Require(first >= 0 && row_size >= 0 && first <= stride - row_size,
                 "the columns are outside the values");
    if (values.size && call.error().success()) {
      values.data = static_cast<char*>(values.data) + first * values.ElementBytes();
    }
  }

  // The row of `values` that term i reads, or -1.
  JK_PORTABLE int64_t Source(int64_t i) const {
    const int64_t source = i >= count ? -1 : sources ? sources[i] : i;
    return source >= 0 && source < value_rows ? source : -1;
  }
};

}  // namespace jk
