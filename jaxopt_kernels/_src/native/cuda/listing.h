// A table's terms in the order of their ids, and the sum of those that share one, without atomics.
//
// XLA has sorted all tables' ids together. The call's last two operands are the sorted keys, and
// the place that each came from. A table's keys are its ids plus its entry in the option
// `first_keys`, so it keeps its own stretch of both. The first position of a run of equal keys
// stands for that row. No value in them can lead outside a buffer.
//
// No thread adds more than 16 things for a pack, however often an id occurs. Level k has a cut at
// each multiple of 16ᵏ positions. Where a run crosses one, an earlier launch has summed its piece
// on each side, from terms or from pieces of the level below. A run's sum is that of its pieces at
// the highest level whose cuts it crosses.
//
// The ids of a bag share a row of values, so the pieces would outweigh the gradient. There the
// cuts are four times as far apart, and a thread may add 64 terms.
#pragma once

#include <vector>

#include "../ffi/terms.h"
#include "call.h"
#include "formats.h"
#include "teams.h"

namespace jk::cuda {

// The same numbers are in backend/cuda.py, which sizes the scratch.
inline constexpr int kLevelBits = 4, kMoreBitsInBags = 2;
inline constexpr int64_t kRowShare = 2048;  // A block's least, with rows counted as at least 32.

struct Term {
  int32_t row;  // Of the values, or -1.
  float weight;
};

// What a team finds out once for all packs of a row.
struct Run {
  uint32_t position, key;
  Term first;
  int level;  // That of its pieces. 0 if it has terms alone, and -1 if it has only one.
};

struct Listing {
  Storage values;
  const uint32_t *keys = nullptr, *order = nullptr;  // Null without ids: a position is its row.
  const int32_t* sources = nullptr;
  const float* weights = nullptr;
  void* pieces = nullptr;
  Lines lines;
  int64_t row_size = 0, padded_row_size = 0, stride = 0;
  uint32_t first_key = 0, first_place = 0, num_rows = 0, positions = 0, count = 0, value_rows = 0;
  Teams teams;
  bool packs = false;

  // The next three, and ForEachPack, are those of a cover. See Elements.
  void Adapt(Lines given, bool leaf_packs, int most_lanes = kThreads) {
    lines = given, packs &= leaf_packs, padded_row_size = lines.Padded(row_size);
    teams = Teams(padded_row_size, packs, /*packs_of_lane=*/4, most_lanes);
  }

  int Blocks() const {
    const int most = BlocksFor(positions * std::max<int64_t>(row_size, kWarpSize), kRowShare);
    return row_size ? std::min(teams.Blocks(positions), most) : 0;
  }

  template <typename Formats>
  bool Suits() const {
    static_assert(Formats::kWidth == kPackSize);
    return packs && Formats::FitGradient(values);
  }

  template <typename Formats, int /*kUnroll*/ = 1, typename Visit>
  JK_DEVICE void ForEachPack(Share share, int thread, const Visit& visit) const {
    WithWidth<Formats>(packs, [&](auto width) {
      constexpr int V = decltype(width)::value;
      ForEachRow(share, thread, [&](int64_t row, const Run& run) {
        ForEachPlace<Formats, V>(row, thread, [&](Place place, int64_t column) {
          visit(width, place, [&] { return Sum<Formats, V>(run, column); }, run.first.row >= 0);
        });
      });
    });
  }

  // Calls visit(row, Run) for each listed row that falls to the thread's team.
  template <typename Visit>
  JK_DEVICE void ForEachRow(Share share, int thread, const Visit& visit) const {
    teams.ForEachRow(share, positions, thread, [&](uint32_t position) {
      const Run run = RunAt(position);  // First, so that its loads overlap with the row's.
      if (const int64_t row = Row(position); row >= 0) visit(row, run);
    });
  }

  // Calls visit(Place in the table, first column) for each of the thread's packs of a row.
  template <typename Formats, int V, typename Visit>
  JK_DEVICE void ForEachPlace(int64_t row, int thread, const Visit& visit) const {
    const int64_t start = row * padded_row_size;
    teams.ForEachColumn<V>(padded_row_size, thread, [&](int64_t column) {
      if constexpr (Formats::kIsGeneral) {
        const Place place = lines.Locate(start + column);
        if (place.block_length) visit(place, place.at - row * row_size);
      } else {
        visit(Place{start + column, start + column}, column);
      }
    });
  }

  // The row that this position stands for, or -1.
  JK_DEVICE int64_t Row(uint32_t position) const {
    if (!keys) return position;
    const uint32_t key = keys[position], before = position ? keys[position - 1] : ~key;
    return key != before && IsRow(key) ? int64_t{key - first_key} : -1;
  }

  JK_DEVICE bool IsRow(uint32_t key) const { return key - first_key < num_rows; }

  JK_DEVICE Run RunAt(uint32_t position) const {
    Run run{position, keys ? keys[position] : 0, TermAt(position), -1};
    while (keys && Has(NextCut(position, run.level + 1), run.key)) ++run.level;
    return run;
  }

  // Some columns of a run's sum.
  template <typename Formats, int V>
  JK_DEVICE Pack<typename Formats::Number, V> Sum(const Run& run, int64_t column) const {
    if (run.level >= 0) return SumToNextCut<Formats, V>(run, /*is_continued=*/false, column);
    Pack<typename Formats::Number, V> sum{};
    if (run.first.row >= 0)
      Add(sum, run.first, LoadPack<Formats, V>(values, At(run.first, column)));
    return sum;
  }

  // Sums a run's terms or pieces, from its position to the next cut of the level above theirs.
  template <typename Formats, int V>
  JK_DEVICE Pack<typename Formats::Number, V> SumToNextCut(const Run& run, bool is_continued,
                                                           int64_t column) const {
    using T = typename Formats::Number;
    const int64_t end = std::min<int64_t>(NextCut(run.position, run.level + 1), positions);
    if (!run.level) return SumTerms<Formats, V>({run.position, end}, run.key, column);

    const T* level = PiecesOf<T>(run.level) + column;
    auto piece = [&](int64_t index) {
      return *reinterpret_cast<const Pack<T, V>*>(level + index * row_size);
    };
    const int shift = BitsOf(run.level);
    int64_t cut = run.position >> shift;
    Pack<T, V> sum = piece(2 * cut - is_continued);
    JK_UNROLL_BY(1)
    for (bool goes_on = true; goes_on; cut += kAtOnce) {
      Pack<T, V> parts[kAtOnce] = {};
      ForEachIndex<kAtOnce>([&](int k) {
        const int64_t position = (cut + 1 + k) << shift;
        goes_on = position < end && keys[position] == run.key;
        if (goes_on) parts[k] = piece(2 * (cut + k) + 1);
      });
      ForEachIndex<kAtOnce>([&](int k) { Add(sum, Term{0, 1}, parts[k]); });
    }
    return sum;
  }

  // Those in the range that have this key, which come first.
  template <typename Formats, int V>
  JK_DEVICE Pack<typename Formats::Number, V> SumTerms(Range range, uint32_t key,
                                                       int64_t column) const {
    Pack<typename Formats::Number, V> sum{};
    JK_UNROLL_BY(1)
    for (bool goes_on = true; goes_on; range.begin += kAtOnce) {
      Term terms[kAtOnce];
      StoredPack<Formats, kGradient, V> fetched[kAtOnce];
      ForEachIndex<kAtOnce>([&](int k) {
        goes_on = range.begin + k < range.end && (!keys || keys[range.begin + k] == key);
        terms[k] = goes_on ? TermAt(range.begin + k) : Term{-1, 1};
      });
      ForEachIndex<kAtOnce>([&](int k) {
        if (terms[k].row >= 0) fetched[k].Fetch(values, At(terms[k], column));
      });
      ForEachIndex<kAtOnce>([&](int k) {
        if (terms[k].row >= 0) Add(sum, terms[k], fetched[k].Load(values));
      });
    }
    return sum;
  }

  // The logarithm of the distance between a level's cuts.
  JK_PORTABLE int BitsOf(int level) const {
    return kLevelBits * level + (level && sources ? kMoreBitsInBags : 0);
  }

  // Each cut has two, the first of which ends there. Level 0 has none.
  JK_PORTABLE uint32_t PieceCount(int level) const {
    return keys ? 2 * (int64_t{positions - 1} >> BitsOf(level)) : 0;
  }

  template <typename T>
  JK_DEVICE T* PiecesOf(int level) const {
    int64_t before = 0;
    JK_UNROLL_BY(1)
    while (--level) before += PieceCount(level);
    return static_cast<T*>(pieces) + before * row_size;
  }

 private:
  static constexpr int kAtOnce = 4;  // So that their loads overlap.

  JK_DEVICE int64_t NextCut(int64_t position, int level) const {
    return ((position >> BitsOf(level)) + 1) << BitsOf(level);
  }

  JK_DEVICE bool Has(int64_t position, uint32_t key) const {
    return position < positions && keys[position] == key;
  }

  // Ids that only list a row come after those of the terms.
  JK_DEVICE Term TermAt(uint32_t position) const {
    const uint32_t term = order ? order[position] - first_place : position;
    if (term >= count) return {-1, 1};
    const uint32_t row = sources ? sources[term] : term;
    return {row < value_rows ? int32_t(row) : -1, weights ? weights[term] : 1};
  }

  JK_DEVICE int64_t At(Term term, int64_t column) const { return term.row * stride + column; }

  template <typename T, int V>
  static JK_DEVICE void Add(Pack<T, V>& sum, Term term, const Pack<T, V>& x) {
    ForEachIndex<V>([&](int e) { sum[e] += T(term.weight) * x[e]; });
  }
};

// Takes the sorted keys from the call.
std::vector<Listing> ListTables(Call& call, const std::vector<Terms>& tables);

// Takes scratch for the pieces, and sums them. Until then, Listing::Sum must not be called.
template <typename T>
void SumPieces(Call& call, std::vector<Listing>& listings);

}  // namespace jk::cuda
