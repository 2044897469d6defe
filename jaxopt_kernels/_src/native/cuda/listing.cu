#include "listing.h"

namespace jk::cuda {
namespace {

template <typename T>
struct TileSums {
  using Shared = NoSharedMemory;
  Listing listings[kMaxLeaves];
  Grid grid;
  int64_t length;  // Of a tile at this level, in positions.

  JK_DEVICE void operator()(int block, Shared&) const {
    const Share share = grid.Find(block);
    const Listing& table = listings[share.leaf];
    const int64_t size = table.positions / length * table.row_size;
    EachThread([&](int thread) {
      share.ForEachPack<T>(size, table.packs, thread, [&](auto width, int64_t i) {
        constexpr int V = decltype(width)::value;
        const int64_t tile = i / table.row_size, column = i - tile * table.row_size;
        const uint32_t key = table.keys[tile * length];
        if (!table.IsRow(key) || table.keys[(tile + 1) * length - 1] != key) return;
        const Range parts{tile * kTile, (tile + 1) * kTile};
        Pack<T, V> sum{};
        length == kTile ? table.AddTerms(sum, parts, column)
                        : table.AddTiles(sum, table.tiles, parts, column);
        StorePack(length == kTile ? table.tiles : table.large_tiles, i, sum);
      });
    });
  }
};

int64_t TileElements(const Listing& table, int64_t length) {
  return table.keys ? table.positions / length * table.row_size : 0;
}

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
    table.packs =
        Packs(table.values) && terms.row_size % kPackSize == 0 && terms.stride % kPackSize == 0;
    if (!terms.has_ids || !terms.id_count) continue;
    table.keys = keys + place, table.order = order + place;
    table.first_key = first_keys[i], table.first_place = place;
    place += terms.id_count;
  }
  return listings;
}

template <typename T>
void SumTiles(Call& call, std::vector<Listing>& listings) {
  for (Listing& table : listings) {
    table.tiles = call.Scratch<T>(TileElements(table, kTile));
    table.large_tiles = call.Scratch<T>(TileElements(table, kTile * kTile));
  }
  for (const int64_t length : {kTile, kTile * kTile}) {
    InBatches(listings, [&](const Listing* tables, int count) {
      TileSums<T> kernel{{}, {}, length};
      for (int i = 0; i < count; ++i) {
        kernel.listings[i] = tables[i];
        kernel.grid.Add(TileElements(tables[i], length), kRowShare);
      }
      call.Launch(kernel.grid.blocks(), kernel);
    });
  }
}

template void SumTiles<float>(Call&, std::vector<Listing>&);
template void SumTiles<double>(Call&, std::vector<Listing>&);

}  // namespace jk::cuda
