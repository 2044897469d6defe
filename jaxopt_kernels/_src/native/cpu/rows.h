// Walks the listed rows of a leaf where they lie.
#pragma once

#include "groups.h"
#include "storage.h"

namespace jk {

// Asks for up to `most_bytes` of a row in each of the leaf's arrays.
template <typename T>
__attribute__((always_inline)) inline void PrefetchLeafRow(const Leaf<T>& leaf, int64_t id,
                                                           int64_t most_bytes = INT64_MAX) {
  auto fetch = [=](const void* array, int64_t bytes) __attribute__((always_inline)) {
    PrefetchRow(static_cast<const char*>(array) + id * bytes, std::min(bytes, most_bytes));
  };
  fetch(leaf.param.first, leaf.row_size * leaf.param.first_bytes);
  if (leaf.param.second) fetch(leaf.param.second, leaf.row_size * leaf.param.second_bytes);
  for (int k = 0; k < leaf.element_slots; ++k) {
    fetch(leaf.slots[k].first, leaf.row_size * leaf.slots[k].first_bytes);
    if (leaf.line) fetch(leaf.slots[k].second, leaf.row_blocks * sizeof(uint16_t));
  }
  if (leaf.Has(kByRow)) fetch(leaf.slots[0].first, leaf.slots[0].first_bytes);
}

// The processor finds the pages of several rows at once only if they are asked for together.
template <typename T>
__attribute__((always_inline)) inline void PrefetchPages(const Leaf<T>& leaf, const Groups& groups,
                                                         int64_t begin, int64_t end,
                                                         const int32_t* by_row = nullptr) {
  for (int64_t i = begin; i < end; ++i) {
    PrefetchLeafRow(leaf, groups.Id(i), 1);
    if (by_row) __builtin_prefetch(by_row + groups.Id(i));
  }
}

inline constexpr int64_t kRowsAhead = 8, kPagesAtOnce = 32;

// Calls visit(group, row's id) for each group of the chunk. If that reads a number for each row,
// `by_row` has those asked for too.
template <typename T, typename Visit>
void ForEachListedRow(const Leaf<T>& leaf, const Groups& groups, const Chunk& chunk,
                      const Visit& visit, const int32_t* by_row = nullptr) {
  const int64_t end = chunk.begin + chunk.size;
  for (int64_t i = chunk.begin - kRowsAhead, asked = chunk.begin; i < end; ++i) {
    if (asked <= i + 2 * kRowsAhead) {
      PrefetchPages(leaf, groups, asked, std::min(asked + kPagesAtOnce, end), by_row);
      asked += kPagesAtOnce;
    }
    if (i + kRowsAhead < end) PrefetchLeafRow(leaf, groups.Id(i + kRowsAhead));
    if (i >= chunk.begin) visit(i, groups.Id(i));
  }
}

}  // namespace jk
