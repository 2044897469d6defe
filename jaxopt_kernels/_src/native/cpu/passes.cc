// Orders a rule's passes over all leaves of one call.
//
// A leaf without a trust ratio takes one pass. One with a ratio is measured and then moved. Unless
// its slots are exact, both of those passes advance them, and only the second stores.
#include "five_bytes.h"
#include "rows.h"

namespace jk {
namespace {

// What the first pass finds in a chunk.
struct Measured {
  double pp = 0, uu = 0;
  bool edited = true;  // Until it is known.
};

// A leaf's chunks, and how far its first pass has come.
struct Progress {
  size_t first = 0, count = 0;
  std::atomic<size_t> measured{0};
  std::atomic<bool> has_ratio{false};
};

struct Task {
  size_t chunk;
  bool measures, finishes;
};

// A cover splits the elements that step into chunks, and walks one, with on_tile(tile, whether its
// changes are summed). This one has them all.
template <typename T>
struct AllElements {
  const Step<T>& step;

  int64_t Work() const {
    int64_t elements = 0;
    for (const Leaf<T>& leaf : step.leaves) elements += leaf.size();
    return elements;
  }

  // A chunk has one rate, so it ends with its slice if that has a scale of its own.
  void AppendChunks(size_t i, std::vector<Chunk>& chunks) const {
    const Leaf<T>& leaf = step.leaves[i];
    const int64_t run = leaf.slice_scales ? leaf.row_size : leaf.size();
    for (int64_t begin = 0; begin < leaf.size(); begin += run) {
      jk::AppendChunks(i, run, chunks, begin);
    }
  }

  template <typename OnTile>
  bool Walk(const Chunk& chunk, const Pass&, TileWalk<T>& walk, const OnTile& on_tile) const {
    return walk.Over(chunk, [&](const auto& tile) { on_tile(tile, step.squared_changes); });
  }
};

// The cover of a lazy step: it merges each listed row's gradient, and steps that row where it lies.
template <typename T>
struct ListedRows {
  const Step<T>& step;
  GroupedTables grouped;

  int64_t Work() const { return grouped.work; }

  void AppendChunks(size_t leaf, std::vector<Chunk>& chunks) const {
    grouped.tables[leaf].AppendChunks(leaf, chunks);
  }

  template <typename OnTile>
  bool Walk(const Chunk& chunk, const Pass& pass, TileWalk<T>& walk, const OnTile& on_tile) const {
    const Leaf<T>& leaf = step.leaves[chunk.leaf];
    const Groups& groups = grouped.tables[chunk.leaf];
    std::vector<T> grad(leaf.row_size);
    bool edited = false;
    ForEachListedRow(leaf, groups, chunk, [&](int64_t group, int64_t id) {
      if (pass.reads_grad) groups.Sum(group, grad.data());
      const bool sums = step.squared_changes && groups.HasTerm(group);
      edited = walk.OverRow(id, grad.data(), [&](const Tile<T>& tile) { on_tile(tile, sums); });
    });
    return edited;
  }
};

template <typename T, typename Cover>
class Passes {
 public:
  Passes(Call& call, const Step<T>& step, const Cover& cover, const TileRule<T>& rule)
      : call_(call), step_(step), cover_(cover), rule_(rule), progress_(step.leaves.size()) {}

  void Run() {
    for (size_t i = 0; i < step_.leaves.size(); ++i) Plan(i);
    found_.resize(chunks_.size()), moved_.resize(chunks_.size());
    ForEachTask(call_.pool, tasks_.size(), cover_.Work(), [this](size_t i) {
      if (tasks_[i].measures) Walk(tasks_[i].chunk, /*measures=*/true);
      if (tasks_[i].finishes) Walk(tasks_[i].chunk, /*measures=*/false);
    });
    ReportChanges(step_, chunks_, moved_);
  }

 private:
  bool HasRatio(const Leaf<T>& leaf) const { return rule_.adam && leaf.Has(kHasRatio); }
  bool AdvancesLast(const Leaf<T>& leaf) const { return !HasRatio(leaf) || !leaf.has_exact_slots; }

  // A leaf moves as soon as it is measured, and from its end, which is what the caches still hold.
  void Plan(size_t i) {
    const Leaf<T>& leaf = step_.leaves[i];
    const size_t first = progress_[i].first = chunks_.size();
    cover_.AppendChunks(i, chunks_);
    const size_t count = progress_[i].count = chunks_.size() - first;
    const bool measures = HasRatio(leaf) && step_.phase != kFinish;
    const bool finishes = step_.phase != kMeasure && (step_.Moves(i) || AdvancesLast(leaf));
    progress_[i].has_ratio = !measures;
    if (HasRatio(leaf) && !measures) {
      step_.summary[i] = ratio_.Of(step_.total_sums[2 * i], step_.total_sums[2 * i + 1]);
    }
    if (count > 1 && measures && finishes) {
      for (size_t k = 0; k < count; ++k) tasks_.push_back({first + k, true, false});
      for (size_t k = count; k-- > 0;) tasks_.push_back({first + k, false, true});
    } else {
      for (size_t k = 0; k < count; ++k) tasks_.push_back({first + k, measures, finishes});
    }
  }

  void Walk(size_t chunk, bool measures) {
    const size_t i = chunks_[chunk].leaf;
    const Leaf<T>& leaf = step_.leaves[i];
    while (!measures && !progress_[i].has_ratio) std::this_thread::yield();
    const T scale = leaf.slice_scales ? leaf.slice_scales[chunks_[chunk].begin / leaf.row_size] : 1;
    const bool advances = measures || AdvancesLast(leaf);
    const bool moves = !measures && step_.Moves(i) && (scale != 0 || leaf.change);
    if (!advances && !moves) return;
    const bool reads_param = measures || moves || (leaf.Has(kDecays) && rule_.decay_enters_slots);
    const Pass pass{measures, reads_param, /*reads_grad=*/advances, moves, found_[chunk].edited};
    LaneSums sums;
    double moved = 0;
    const T ratio = measures ? 1 : scale * step_.summary[i];
    const bool edited = Work(chunks_[chunk], pass, ratio, sums, moved);
    moved_[chunk] = moved;
    if (!measures) return;
    found_[chunk] = {SumOfLanes(sums.pp), SumOfLanes(sums.uu), edited};
    if (++progress_[i].measured == progress_[i].count) Conclude(i);
  }

  // Returns whether it found an edit to a parameter.
  bool Work(const Chunk& chunk, const Pass& pass, T ratio, LaneSums& sums, double& moved) const {
    if constexpr (std::is_same_v<T, float>) {
      if (rule_.adam && IsFiveBytes(step_.leaves[chunk.leaf], pass)) {
        StepFiveBytes(call_.max_isa, *rule_.adam, step_, chunk, ratio,
                      pass.measures ? &sums : nullptr, step_.squared_changes ? &moved : nullptr);
        return false;
      }
    }
    TileWalk<T> walk(call_.max_isa, step_, chunk.leaf, pass, ratio);
    return cover_.Walk(chunk, pass, walk, [&](const auto& tile, bool counts) {
      if (pass.measures) return rule_.AdvanceAndMeasure(tile, sums);
      double* total = counts ? &moved : nullptr;
      if (pass.reads_grad && pass.moves) return rule_.AdvanceAndMove(tile, total);
      if constexpr (std::is_same_v<decltype(tile), const Tile<T>&>) {
        pass.reads_grad ? rule_.Advance(tile) : rule_.Move(tile, total);
      }
    });
  }

  // Chunks are added in one order, whichever thread finishes last.
  void Conclude(size_t i) {
    Measured total;
    for (size_t k = progress_[i].first; k < progress_[i].first + progress_[i].count; ++k) {
      total.pp += found_[k].pp, total.uu += found_[k].uu;
    }
    if (step_.phase == kMeasure) {
      step_.summary[2 * i] = total.pp, step_.summary[2 * i + 1] = total.uu;
    } else {
      step_.summary[i] = ratio_.Of(total.pp, total.uu);
    }
    progress_[i].has_ratio = true;
  }

  Call& call_;
  const Step<T>& step_;
  const Cover& cover_;
  const TileRule<T>& rule_;
  const TrustRatio<T> ratio_{call_};
  std::vector<Progress> progress_;
  std::vector<Chunk> chunks_;
  std::vector<Measured> found_;
  std::vector<double> moved_;
  std::vector<Task> tasks_;
};

}  // namespace

template <typename T>
void StepLeaves(Call& call, const TileRule<T>& rule) {
  const Step<T> step(call, rule.slot_count, rule.adam);
  if (call.Mismatched()) return;
  const bool gives_sums = step.phase == kMeasure;
  std::fill_n(step.summary, step.leaves.size() * (gives_sums ? 2 : 1), gives_sums ? 0 : 1);
  if (step.squared_changes) std::fill_n(step.squared_changes, step.leaves.size(), 0);
  if (step.skip) {
    for (const Leaf<T>& leaf : step.leaves) {
      if (leaf.change) std::fill_n(static_cast<T*>(leaf.change), leaf.size(), 0);
    }
  } else if (step.by_row) {
    StepByRow(call, step);
  } else if (step.has_terms) {
    Passes(call, step, ListedRows<T>{step, {call, step.AllTerms()}}, rule).Run();
  } else {
    Passes(call, step, AllElements<T>{step}, rule).Run();
  }
  for (size_t i = 0; i < step.leaves.size(); ++i) {
    if (T* ratio = step.leaves[i].ratio) *ratio = step.summary[i];
  }
}

template void StepLeaves(Call&, const TileRule<float>&);
template void StepLeaves(Call&, const TileRule<double>&);

}  // namespace jk
