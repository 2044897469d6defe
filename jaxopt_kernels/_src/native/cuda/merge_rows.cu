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
  using Formats = AnyFormats<T>;
  Listing table;
  const uint32_t* ranks = nullptr;  // Given for a merge, as is `distinct`.
  int32_t* distinct = nullptr;
  T* sums;
  int64_t rows;
  int64_t bag_length = 0;  // For bags without ids, which are equally long runs of terms.
  Grid grid = {};

  JK_DEVICE void operator()(int block, Shared&) const {
    const Share share = grid.Find(block);
    EachThread([&](int thread) {
      table.teams.ForEachRow(share, rows, thread, [&](uint32_t row) { Write(row, thread); });
    });
  }

  JK_DEVICE void Write(int64_t row, int thread) const {
    const int64_t position = table.keys ? Find(row) : -1;
    if (distinct && !table.teams.LaneOf(thread)) {
      distinct[row] = position < 0 ? table.num_rows : table.Row(position);
    }
    const Run run = position < 0 ? Run{0, 0, {-1, 1}, -1} : table.RunAt(position);
    const Range bag{row * bag_length, (row + 1) * bag_length};
    WithWidth<Formats>(table.packs, [&](auto width) {
      constexpr int V = decltype(width)::value;
      table.teams.ForEachColumn<V>(table.row_size, thread, [&](int64_t column) {
        StorePack(sums, row * table.row_size + column,
                  bag_length ? table.SumTerms<Formats, V>(bag, 0, column)
                             : table.Sum<Formats, V>(run, column));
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

  SumPieces<T>(call, listings);
  Listing& table = kernel.table = listings[0];
  table.packs &= HoldsPacks(kernel.sums, sizeof(T), kPackSize);
  table.teams = Teams(table.row_size, table.packs, /*packs_of_lane=*/merges ? 4 : 1);
  kernel.grid.Add(table.teams.Blocks(kernel.rows));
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
