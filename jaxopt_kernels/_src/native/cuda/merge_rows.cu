// Writes out sums of terms: one for each distinct id, or one for each bag.
//
// Each row of the result searches for its terms, so all are written once. A merge has a last
// operand for that: at each sorted position, how many distinct keys come before its own.
#include "listing.h"

namespace jk::cuda {
namespace {

template <typename T>
struct RowSums {
  using Shared = NoSharedMemory;
  Listing table;
  const uint32_t* ranks = nullptr;  // Given for a merge, as is `distinct`.
  int32_t* distinct = nullptr;
  T* sums;
  int64_t rows;
  int64_t bag_length = 0;  // For bags without ids, which are equally long runs of terms.
  Grid grid = {};

  JK_DEVICE void operator()(int block, Shared&) const {
    const Share share = grid.Find(block);
    // A row without elements still has an id.
    const int64_t row_size = std::max<int64_t>(table.row_size, 1);
    EachThread([&](int thread) {
      share.ForEachPack<T>(rows * row_size, table.packs, thread, [&](auto width, int64_t at) {
        constexpr int V = decltype(width)::value;
        const int64_t row = at / row_size, column = at - row * row_size;
        const int64_t position = table.keys ? Find(row) : -1;
        if (distinct && !column)
          distinct[row] = position < 0 ? table.num_rows : table.Row(position);
        if (!table.row_size) return;
        Pack<T, V> sum{};
        if (position >= 0) sum = table.Sum<T, V>(position, column);
        if (bag_length) table.AddTerms(sum, {row * bag_length, (row + 1) * bag_length}, column);
        StorePack(sums, at, sum);
      });
    });
  }

  // The position that stands for this row of the result, or -1.
  JK_DEVICE int64_t Find(int64_t row) const {
    const uint32_t* sorted = ranks ? ranks : table.keys;
    const int64_t wanted = ranks ? row : table.first_key + row;
    const int64_t position = LowerBound(sorted, {0, table.positions}, wanted);
    const bool found = position < table.positions && sorted[position] == wanted;
    return found && table.Row(position) >= 0 ? position : -1;
  }
};

template <typename T>
void WriteSums(Call& call, const Terms& terms, bool merges) {
  std::vector<Listing> listings = ListTables(call, {terms});
  RowSums<T> kernel{};
  kernel.rows = merges ? std::min(terms.id_count, terms.num_rows) : terms.num_rows;
  if (merges) {
    call.Require(terms.has_ids, "a merge needs ids");
    if (terms.id_count) kernel.ranks = call.Input<uint32_t>(terms.id_count);
    kernel.distinct = call.Output<int32_t>(kernel.rows);
  } else if (!terms.has_ids && kernel.rows) {
    call.Require(terms.count % kernel.rows == 0, "the ids do not fill the bags");
    kernel.bag_length = terms.count / kernel.rows;
  }
  if (call.error().failure()) return;
  kernel.sums = call.Output<T>(kernel.rows * terms.row_size);
  if (!call.IsReady()) return;

  SumTiles<T>(call, listings);
  kernel.table = listings[0];
  kernel.table.packs &= terms.row_size && IsAligned(kernel.sums, kPackSize * sizeof(T));
  kernel.grid.Add(kernel.rows * std::max<int64_t>(terms.row_size, 1), kRowShare);
  call.Launch(kernel.grid.blocks(), kernel);
}

template <bool kMerges>
void SumRows(Call& call) {
  const Terms terms(call, 0);
  terms.values.dtype == ffi::F64 ? WriteSums<double>(call, terms, kMerges)
                                 : WriteSums<float>(call, terms, kMerges);
}

JK_EXPORT(jk_merge_rows, SumRows<true>);
JK_EXPORT(jk_pool_rows, SumRows<false>);

}  // namespace
}  // namespace jk::cuda
