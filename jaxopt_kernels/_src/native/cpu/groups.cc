#include "groups.h"

#include <array>

namespace jk {
namespace {

constexpr int kMaxDigitBits = 11;
constexpr int64_t kIdsPerThread = 32768, kMostSorters = 8;
// Sorting an id costs about as much as stepping this many elements.
constexpr int64_t kElementsPerId = 16;

// An id above its place among the terms or, if they have no weights, above its source.
using Entry = uint64_t;

// A stable radix sort by the lowest `bits` of the ids. Returns the sorted one of the two arrays.
Entry* Sorted(Entry* entries, Entry* spare, int64_t count, int bits) {
  const int passes = CeilDivide(bits, kMaxDigitBits);
  for (int pass = 0; pass < passes; ++pass) {
    const int width = CeilDivide(bits, passes), shift = 32 + pass * width;
    const uint64_t digits = uint64_t{1} << width;
    std::array<uint32_t, (1 << kMaxDigitBits) + 1> next;
    std::fill_n(next.begin(), digits + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++next[(entries[i] >> shift & (digits - 1)) + 1];
    std::partial_sum(next.begin(), next.begin() + digits, next.begin());
    for (int64_t i = 0; i < count; ++i) {
      spare[next[entries[i] >> shift & (digits - 1)]++] = entries[i];
    }
    std::swap(entries, spare);
  }
  return entries;
}

// The sorted entries of the ids from `first` up to `end`.
struct SortedRange {
  std::unique_ptr<Entry[]> memory;
  const Entry* entries = nullptr;
  int64_t count = 0;

  SortedRange() = default;

  SortedRange(const Terms terms, uint32_t first, uint32_t end) {
    const int32_t* ids = terms.ids;
    const int64_t given = terms.id_count;
    int64_t size = 0;
    for (int64_t i = 0; i < given; ++i) size += ids[i] - first < end - first;
    memory.reset(new Entry[2 * size + 1]);
    Entry* next = memory.get();
    for (int64_t i = 0; i < given; ++i) {
      const uint32_t offset = ids[i] - first;
      *next = Entry{offset} << 32 | uint32_t(terms.weights ? i : terms.Source(i));
      next += offset < end - first;
    }
    int bits = 0;
    while (int64_t{1} << bits < end - first) ++bits;
    entries = Sorted(memory.get(), next, count = size, bits);
  }
};

// Sums some columns, from `first` on. A number of them that is known here stays in registers.
template <typename T, typename Stored, typename Width>
void SumColumns(const TermList& list, const Stored* values, int64_t begin, int64_t end,
                int64_t first, Width width, T* total) {
  constexpr int64_t kAhead = 12;
  const Terms terms = list.terms;
  auto term = [order = list.order](int64_t i) -> int64_t { return order ? order[i] : i; };
  for (int64_t i = begin; i < end; ++i) {
    const int64_t ahead = !first && i + kAhead < list.size ? terms.Source(term(i + kAhead)) : -1;
    if (ahead >= 0) PrefetchRow(values + ahead * terms.stride, terms.row_size * sizeof(Stored));
    const int64_t source = terms.Source(term(i));
    if (source < 0) continue;
    const T weight = terms.weights ? terms.weights[term(i)] : 1;
    const Stored* row = values + source * terms.stride + first;
    ForEach(width, [=](int64_t k) { total[k] += weight * T(Widen(row[k])); });
  }
}

template <typename T, typename Stored>
void SumRows(const TermList& list, const Stored* values, int64_t begin, int64_t end, T* sum) {
  const int64_t row_size = list.terms.row_size;
  int64_t done = 0;
  auto in_blocks = [&](auto width) {
    for (; done + width <= row_size; done += width) {
      T total[width] = {};
      SumColumns(list, values, begin, end, done, width, total);
      ForEach(width, [&](int64_t k) { sum[done + k] = total[k]; });
    }
  };
  if constexpr (std::is_same_v<T, float>) {
    in_blocks(std::integral_constant<int64_t, 4 * kLanes>());
    in_blocks(std::integral_constant<int64_t, kLanes>());
  }
  if (done == row_size) return;
  std::fill(sum + done, sum + row_size, 0);
  SumColumns(list, values, begin, end, done, row_size - done, sum + done);
}

}  // namespace

template <typename T>
void TermList::Sum(int64_t begin, int64_t end, T* sum) const {
  terms.values.AsStored([&](const auto* values) {
    RunVectorised(max_isa, [&] { SumRows(*this, values, begin, end, sum); });
  });
}

template void TermList::Sum(int64_t, int64_t, float*) const;
template void TermList::Sum(int64_t, int64_t, double*) const;

Groups::Groups(Call& call, const Terms& terms)
    : list_{terms, nullptr, terms.count, call.max_isa}, size_(terms.num_rows) {
  if (!terms.has_ids) return;
  // Each thread reads all ids and sorts a range of them. The result is the same for any number.
  const int64_t parts = std::clamp<int64_t>(
      std::min(terms.id_count / kIdsPerThread, call.pool.num_threads()), 1, kMostSorters);
  auto first = [&](int64_t part) -> uint32_t { return terms.num_rows * part / parts; };
  SortedRange ranges[kMostSorters];
  ForEachTask(call.pool, parts, parts * kMinElementsPerThread,
              [&](size_t i) { ranges[i] = SortedRange(terms, first(i), first(i + 1)); });

  const int64_t most = std::min(terms.id_count, terms.num_rows) + 1;
  memory_.reset(new uint32_t[2 * most + terms.id_count]);
  uint32_t *ids = memory_.get(), *starts = ids + most, *order = starts + most, last = UINT32_MAX;
  int64_t size = 0, count = 0;
  for (int64_t part = 0; part < parts; ++part) {
    const uint32_t base = first(part);
    for (const Entry *x = ranges[part].entries, *end = x + ranges[part].count; x < end; ++x) {
      const uint32_t id = base + (*x >> 32);
      ids[size] = id, starts[size] = count, order[count++] = *x;
      size += id != last, last = id;
    }
  }
  starts[size] = count;
  size_ = size, ids_ = ids, starts_ = starts, list_.size = count;
  if (terms.weights) {
    list_.order = order;
  } else {
    list_.terms.sources = reinterpret_cast<const int32_t*>(order), list_.terms.count = count;
  }
}

void Groups::AppendChunks(size_t leaf, std::vector<Chunk>& chunks) const {
  // Scattered rows cost more than elements in a row.
  const int64_t terms = CeilDivide(kChunkSize / 2, std::max<int64_t>(list_.terms.row_size, kLanes));
  for (int64_t begin = 0, end; begin < size_ && list_.terms.row_size; begin = end) {
    end = std::min(begin + terms, size_);
    if (ids_) {
      end = std::lower_bound(starts_ + begin, starts_ + end, starts_[begin] + terms) - starts_;
    }
    chunks.push_back({leaf, begin, end - begin});
  }
}

GroupedTables::GroupedTables(Call& call, const std::vector<Terms>& terms) : tables(terms.size()) {
  int64_t ids = 0;
  for (const Terms& table : terms) ids += table.has_ids ? table.id_count : 0;
  ForEachTask(call.pool, terms.size(), ids * kElementsPerId,
              [&](size_t i) { tables[i] = Groups(call, terms[i]); });
  for (size_t i = 0; i < tables.size(); ++i) {
    tables[i].AppendChunks(i, chunks);
    work += tables[i].Work();
  }
}

}  // namespace jk
