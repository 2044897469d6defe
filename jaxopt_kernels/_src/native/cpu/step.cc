// Orders a rule's passes over all leaves of one call.
//
// A leaf without a trust ratio takes one pass. One with a ratio is measured and then moved. Slots
// in another format are rounded last, so both of those passes advance them, and the second stores.
#include "storage.h"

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

template <typename T>
class Passes {
 public:
  Passes(const Step<T>& step, const TileRule<T>& rule, const MeasuringRule<T>* measuring)
      : step_(step), rule_(rule), measuring_(measuring), progress_(step.leaves.size()) {
    for (size_t i = 0; i < step.leaves.size(); ++i) Plan(i);
    found_.resize(chunks_.size());
  }

  void Run(Call& call) {
    call.Run(tasks_.size(), elements_, [this](size_t i) {
      if (tasks_[i].measures) Walk(tasks_[i].chunk, /*measures=*/true);
      if (tasks_[i].finishes) Walk(tasks_[i].chunk, /*measures=*/false);
    });
  }

 private:
  bool HasRatio(const Leaf<T>& leaf) const { return measuring_ && leaf.Has(kHasRatio); }
  bool Moves(const Leaf<T>& leaf) const { return leaf.change || (step_.apply && leaf.lr_scale); }
  bool AdvancesLast(const Leaf<T>& leaf) const { return !HasRatio(leaf) || leaf.has_other_slots; }

  // A leaf moves as soon as it is measured, and from its end, which is what the caches still hold.
  void Plan(size_t i) {
    const Leaf<T>& leaf = step_.leaves[i];
    const size_t first = progress_[i].first = chunks_.size();
    AppendChunks(i, leaf.size(), chunks_);
    const size_t count = progress_[i].count = chunks_.size() - first;
    elements_ += leaf.size();
    const bool measures = HasRatio(leaf) && step_.phase != kFinish;
    const bool finishes = step_.phase != kMeasure && (Moves(leaf) || AdvancesLast(leaf));
    progress_[i].has_ratio = !measures;
    if (HasRatio(leaf) && !measures && count) {
      step_.summary[i] = measuring_->Ratio(step_.total_sums[2 * i], step_.total_sums[2 * i + 1]);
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
    const bool advances = measures || AdvancesLast(leaf), moves = !measures && Moves(leaf);
    const bool reads_param = measures || moves || (leaf.Has(kDecays) && rule_.DecayEntersSlots());
    const Pass pass{measures, reads_param, /*reads_grad=*/advances, moves, found_[chunk].edited};
    LaneSums sums;
    TileWalk<T> walk(step_, leaf, pass, measures ? 1 : step_.summary[i]);
    const bool edited = walk.Over(chunks_[chunk], [&](const auto& tile) {
      if (measures) return measuring_->AdvanceAndMeasure(tile, sums);
      if (advances && moves) return rule_.AdvanceAndMove(tile);
      if constexpr (std::is_same_v<decltype(tile), const Tile<T>&>) {
        advances ? rule_.Advance(tile) : measuring_->Move(tile);
      }
    });
    if (!measures) return;
    found_[chunk] = {SumOfLanes(sums.pp), SumOfLanes(sums.uu), edited};
    if (++progress_[i].measured == progress_[i].count) Conclude(i);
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
      step_.summary[i] = measuring_->Ratio(total.pp, total.uu);
    }
    progress_[i].has_ratio = true;
  }

  const Step<T>& step_;
  const TileRule<T>& rule_;
  const MeasuringRule<T>* measuring_;
  std::vector<Progress> progress_;
  std::vector<Chunk> chunks_;
  std::vector<Measured> found_;
  std::vector<Task> tasks_;
  int64_t elements_ = 0;
};

}  // namespace

template <typename T>
void StepLeaves(Call& call, int slot_count, const TileRule<T>& rule,
                const MeasuringRule<T>* measuring) {
  const Step<T> step(call, slot_count);
  if (call.Mismatched()) return;
  const bool gives_sums = step.phase == kMeasure;
  std::fill_n(step.summary, step.leaves.size() * (gives_sums ? 2 : 1), gives_sums ? 0 : 1);
  if (!step.skip) Passes<T>(step, rule, measuring).Run(call);
  for (size_t i = 0; i < step.leaves.size(); ++i) {
    const Leaf<T>& leaf = step.leaves[i];
    if (leaf.change && step.skip) std::fill_n(leaf.change, leaf.size(), 0);
    if (leaf.ratio) *leaf.ratio = step.summary[i];
  }
}

template void StepLeaves(Call&, int, const TileRule<float>&, const MeasuringRule<float>*);
template void StepLeaves(Call&, int, const TileRule<double>&, const MeasuringRule<double>*);

}  // namespace jk
