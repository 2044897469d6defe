// Walks the listed rows of a leaf where they lie.
#pragma once

#include "groups.h"
#include "storage.h"

namespace jk {

template <typename T>
GroupedTables GroupLeaves(Call& call, const Step<T>& step) {
  std::vector<const Terms*> terms;
  for (const Leaf<T>& leaf : step.leaves) terms.push_back(&leaf.terms);
  return GroupedTables(call, terms);
}

template <typename T>
__attribute__((always_inline)) inline void PrefetchLeafRow(const Leaf<T>& leaf, int64_t id) {
  auto fetch = [id](const Floats& array, int64_t size) __attribute__((always_inline)) {
    const int64_t bytes = size * array.ElementBytes();
    PrefetchRow(static_cast<const char*>(array.data) + id * bytes, bytes);
  };
  fetch(leaf.param, leaf.row_size);
  if (leaf.master) PrefetchRow(leaf.master + id * leaf.row_size, leaf.row_size * sizeof(T));
  for (int k = 0; k < leaf.element_slots; ++k) fetch(leaf.slots[k], leaf.row_size);
  if (leaf.Has(kByRow)) fetch(leaf.slots[0], 1);
}

inline constexpr int64_t kRowsAhead = 8;

// Calls visit(group, row's id) for each group of the chunk.
template <typename T, typename Visit>
void ForEachListedRow(const Leaf<T>& leaf, const Groups& groups, const Chunk& chunk,
                      const Visit& visit) {
  const int64_t end = chunk.begin + chunk.size;
  for (int64_t i = chunk.begin - kRowsAhead; i < end; ++i) {
    if (i + kRowsAhead < end) PrefetchLeafRow(leaf, groups.Id(i + kRowsAhead));
    if (i >= chunk.begin) visit(i, groups.Id(i));
  }
}

}  // namespace jk
