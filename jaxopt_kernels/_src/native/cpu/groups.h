// Sorts terms by their ids, and sums those of one id.
#pragma once

#include <numeric>
#include <vector>

#include "../ffi/terms.h"
#include "call.h"

namespace jk {

inline constexpr int64_t kCacheLine = 64;

// Rows lie anywhere in their table, so each is a cache miss unless it is asked for early.
__attribute__((always_inline)) inline void PrefetchRow(const void* row, int64_t bytes) {
  constexpr int64_t kMostBytes = 1024;  // By then the processor has seen the stream.
  for (int64_t at = 0; at < std::min(bytes, kMostBytes); at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(row) + at);
  }
}

// A list of terms: those at `order`, or all in turn if that is null.
struct TermList {
  Terms terms;
  const uint32_t* order = nullptr;
  int64_t size = 0;
  int32_t max_isa = 0;

  // Sets `sum` to that of a range of the list, added in order. What follows is fetched ahead.
  template <typename T>
  void Sum(int64_t begin, int64_t end, T* sum) const;
};

// The distinct rows that some terms list, ascending, each with its terms in their given order.
class Groups {
 public:
  Groups() = default;
  Groups(Call& call, const Terms& terms);

  int64_t size() const { return size_; }
  int64_t Id(int64_t group) const { return ids_ ? ids_[group] : group; }

  // Ids that only list a row come after those of the terms.
  bool HasTerm(int64_t group) const {
    const int64_t first = ids_ ? starts_[group] : group;
    return list_.terms.Source(list_.order ? list_.order[first] : first) >= 0;
  }

  template <typename T>
  void Sum(int64_t group, T* sum) const {
    ids_ ? list_.Sum(starts_[group], starts_[group + 1], sum) : list_.Sum(group, group + 1, sum);
  }

  // Splits the groups into chunks of about equal work.
  void AppendChunks(size_t leaf, std::vector<Chunk>& chunks) const;
  int64_t Work() const { return (size_ + list_.size) * list_.terms.row_size; }

 private:
  TermList list_;
  int64_t size_ = 0;
  std::unique_ptr<uint32_t[]> memory_;
  const uint32_t *ids_ = nullptr, *starts_ = nullptr;
};

// The groups of several tables, with chunks that cover them.
struct GroupedTables {
  std::vector<Groups> tables;
  std::vector<Chunk> chunks;
  int64_t work = 0;

  GroupedTables(Call& call, const std::vector<Terms>& terms);

  // Calls visit(chunk's index, chunk, its table's groups) for each chunk.
  template <typename Visit>
  void ForEachChunk(Call& call, const Visit& visit) const {
    call.Run(chunks.size(), work, [&](size_t i) { visit(i, chunks[i], tables[chunks[i].leaf]); });
  }
};

}  // namespace jk
