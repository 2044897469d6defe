// Orders a rule's passes over all leaves of one call.
//
// A leaf without a trust ratio takes one pass. One with a ratio is measured and then moved. Unless
// its slots are exact, both of those passes advance them, and only the second stores.
#pragma once

#include "storage.h"

namespace jk {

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

// A cover splits the elements that step into chunks, and walks one.
template <typename T, typename Cover>
class Passes {
 public:
  Passes(const Step<T>& step, const Cover& cover, const TileRule<T>& rule,
         const MeasuringRule<T>* measuring)
      : step_(step),
        cover_(cover),
        rule_(rule),
        measuring_(measuring),
        progress_(step.leaves.size()) {
    for (size_t i = 0; i < step.leaves.size(); ++i) Plan(i);
    found_.resize(chunks_.size());
  }

  void Run(Call& call) {
    max_isa_ = call.max_isa;
    ForEachTask(call.pool, tasks_.size(), cover_.Work(), [this](size_t i) {
      if (tasks_[i].measures) Walk(tasks_[i].chunk, /*measures=*/true);
      if (tasks_[i].finishes) Walk(tasks_[i].chunk, /*measures=*/false);
    });
  }

 private:
  bool HasRatio(const Leaf<T>& leaf) const { return measuring_ && leaf.Has(kHasRatio); }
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
    const T scale = leaf.slice_scales ? leaf.slice_scales[chunks_[chunk].begin / leaf.row_size] : 1;
    const bool advances = measures || AdvancesLast(leaf);
    const bool moves = !measures && step_.Moves(i) && (scale != 0 || leaf.change);
    if (!advances && !moves) return;
    const bool reads_param = measures || moves || (leaf.Has(kDecays) && rule_.DecayEntersSlots());
    const Pass pass{measures, reads_param, /*reads_grad=*/advances, moves, found_[chunk].edited};
    LaneSums sums;
    TileWalk<T> walk(max_isa_, step_, i, pass, measures ? 1 : scale * step_.summary[i]);
    const bool edited = cover_.Walk(chunks_[chunk], pass, walk, [&](const auto& tile) {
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
  const Cover& cover_;
  const TileRule<T>& rule_;
  const MeasuringRule<T>* measuring_;
  std::vector<Progress> progress_;
  std::vector<Chunk> chunks_;
  std::vector<Measured> found_;
  std::vector<Task> tasks_;
  int32_t max_isa_ = 0;
};

}  // namespace jk
