#include "listing.h"

namespace jk::cuda {
namespace {

// Sums the pieces of one level.
template <typename T>
struct PieceSums {
  using Shared = NoSharedMemory;
  using Formats = AnyFormats<T>;
  int level;
  Listing listings[kMaxLeaves] = {};
  Grid grid = {};

  JK_DEVICE void operator()(int block, Shared&) const {
    const Share share = grid.Find(block);
    const Listing& table = listings[share.leaf];
    EachThread([&](int thread) {
      table.teams.ForEachRow(share, table.PieceCount(level), thread,
                             [&](uint32_t piece) { Sum(table, piece, thread); });
    });
  }

  JK_DEVICE void Sum(const Listing& table, uint32_t piece, int thread) const {
    const uint32_t length = 1u << table.BitsOf(level), cut = (piece / 2 + 1) * length;
    const bool is_continued = piece % 2;
    Run run{cut, table.keys[cut], {}, level - 1};
    if (table.keys[cut - 1] != run.key || !table.IsRow(run.key)) return;
    if (!is_continued) {
      run.position = LowerBound(table.keys, {cut - length, cut}, run.key);
      if (table.Row(run.position) < 0) return;  // It is the piece after the cut before.
    }
    WithWidth<Formats>(table.packs, [&](auto width) {
      constexpr int V = decltype(width)::value;
      table.teams.ForEachColumn<V>(table.row_size, thread, [&](int64_t column) {
        StorePack(table.PiecesOf<T>(level), piece * table.row_size + column,
                  table.SumToNextCut<Formats, V>(run, is_continued, column));
      });
    });
  }
};

}  // namespace

std::vector<Listing> ListTables(Call& call, const std::vector<Terms>& tables) {
  int64_t total = 0;
  for (const Terms& terms : tables) total += terms.has_ids ? terms.id_count : 0;
  const auto first_keys = call.Options("first_keys");
  call.Require(first_keys.size() == tables.size(), "each table needs its first key");
  call.Require(total <= UINT32_MAX, "there are too many ids");
  const uint32_t* keys = total ? call.Input<uint32_t>(total) : nullptr;
  const uint32_t* order = total ? call.Input<uint32_t>(total) : nullptr;

  std::vector<Listing> listings(tables.size());
  uint32_t place = 0;
  for (size_t i = 0; i < tables.size() && call.error().success(); ++i) {
    const Terms& terms = tables[i];
    Listing& table = listings[i];
    table.values = Storage(terms.values), table.value_rows = terms.value_rows;
    table.sources = terms.sources, table.weights = terms.weights;
    table.row_size = terms.row_size, table.stride = terms.stride;
    table.num_rows = terms.num_rows, table.positions = terms.id_count, table.count = terms.count;
    table.packs = HoldsPacks(table.values, kPackSize) && terms.row_size % kPackSize == 0 &&
                  terms.stride % kPackSize == 0;
    table.Adapt(Lines(), true);
    if (!terms.has_ids || !terms.id_count) continue;
    table.keys = keys + place, table.order = order + place;
    table.first_key = first_keys[i], table.first_place = place;
    place += terms.id_count;
  }
  return listings;
}

template <typename T>
void SumPieces(Call& call, std::vector<Listing>& listings) {
  int levels = 0;
  for (Listing& table : listings) {
    int64_t count = 0;
    for (int level = 1; table.PieceCount(level); ++level) {
      count += table.PieceCount(level), levels = std::max(levels, level);
    }
    table.pieces = call.Scratch<T>(count * table.row_size);
  }
  for (int level = 1; level <= levels; ++level) {
    InBatches(listings, [&](const Listing* tables, int count) {
      PieceSums<T> kernel{level};
      for (int i = 0; i < count; ++i) {
        Listing& table = kernel.listings[i] = tables[i];
        table.teams = Teams(table.row_size, table.packs, /*packs_of_lane=*/1);
        kernel.grid.Add(table.teams.Blocks(table.PieceCount(level)));
      }
      call.Launch(kernel.grid.blocks(), kernel);
    });
  }
}

template void SumPieces<float>(Call&, std::vector<Listing>&);
template void SumPieces<double>(Call&, std::vector<Listing>&);

}  // namespace jk::cuda
