// A few elements of one leaf, and what a rule does with them.
#pragma once

#include "../ffi/leaves.h"
#include "../math/adam.h"
#include "call.h"

namespace jk {

// Small enough that the processor overlaps the loops over one tile, and so its streams of memory.
inline constexpr int64_t kTileSize = 512;
// An array that is converted is asked for a tile ahead. One that the rule's loop reads where it
// lies is best asked for later, before the other streams can push it out of the cache again.
inline constexpr int64_t kNearAhead = 128;

// Where an array will be read soon. That may be past its end, so it is not a pointer.
struct Ahead {
  uintptr_t address, element_bytes;

  static Ahead Of(const void* array, uintptr_t element_bytes, int64_t at = kTileSize) {
    return {reinterpret_cast<uintptr_t>(array) + at * element_bytes, element_bytes};
  }

  // Inlined at once, or GCC would drop the call as having no effect.
  __attribute__((always_inline)) void Fetch(int64_t i) const {
    __builtin_prefetch(reinterpret_cast<void*>(address + i * element_bytes));
  }
};

template <typename T>
struct TileNumbers {
  int64_t size;
  T clip_shrink, clip_factor, weight_decay, lr;
};

// `scales` says whether the gradient has yet to be clipped.
template <typename T>
TileNumbers<T> NumbersOf(const Leaves<T>& step, size_t leaf, T ratio, bool scales) {
  return {0, scales ? step.clip_shrink : 1, scales ? step.clip_factor : 1,
          step.leaves[leaf].Has(kDecays) ? step.weight_decay : 0,
          step.lr * step.LrScale(leaf) * ratio};
}

// All arrays are in the format of the arithmetic. Those stored in another are converted copies.
template <typename T>
struct Tile : TileNumbers<T> {
  static constexpr int kWidth = kLanes;
  static constexpr bool kStoresWhileMeasuring = true;
  const T *p, *g, *decayed, *start;
  T *slots[kMaxSlots], *moved;
  Ahead ahead[3 + kMaxSlots];  // The parameter's two arrays, its gradient and its slots.

  Element<T> At(int64_t i) const {
    return {g[i] * this->clip_shrink * this->clip_factor, this->weight_decay * decayed[i],
            this->lr};
  }
  T Param(int64_t i) const { return p[i]; }
  T Slot(int k, int64_t i) const { return slots[k][i]; }
  void SetSlot(int k, int64_t i, T value) const { slots[k][i] = value; }
  void Move(int64_t i, T change) const { moved[i] = start[i] + change; }

  __attribute__((always_inline)) void Prefetch(int slot_count, int64_t i) const {
    for (int k = 0; k < 3 + slot_count; ++k) ahead[k].Fetch(i);
  }
};

// All arrays are bfloat16, and rounded stochastically. That step is bound by arithmetic and not by
// memory, so it converts in the rule's own loop, while the divider works.
template <typename T>
struct SixByteTile : TileNumbers<T> {
  using Format = Stochastic<BFloat16>;
  static constexpr int kWidth = 2 * kLanes;
  static constexpr bool kStoresWhileMeasuring = false;
  BFloat16 *p, *slots[kMaxSlots];
  const BFloat16* g;
  const uint32_t* hashes;
  T decays;  // A bool would keep the loop from vectorising.

  Element<T> At(int64_t i) const {
    const T decay = this->weight_decay * Param(i);
    return {Widen(g[i]) * this->clip_shrink * this->clip_factor, decays != 0 ? decay : -T(0),
            this->lr};
  }
  T Param(int64_t i) const { return Format{p[i]}.Load(); }
  T Slot(int k, int64_t i) const { return Format{slots[k][i]}.Load(); }
  void SetSlot(int k, int64_t i, T value) const { slots[k][i] = Rounded(1 + k, i, value); }
  void Move(int64_t i, T change) const { p[i] = Rounded(0, i, Format::Moved(Param(i), change)); }

  BFloat16 Rounded(int k, int64_t i, T value) const {
    return Format::Store(value, hashes[i] * NoiseFactor(k)).first;
  }

  __attribute__((always_inline)) void Prefetch(int slot_count, int64_t i) const {
    Ahead::Of(p, sizeof(*p)).Fetch(i), Ahead::Of(g, sizeof(*g)).Fetch(i);
    for (int k = 0; k < slot_count; ++k) Ahead::Of(slots[k], sizeof(*p)).Fetch(i);
  }
};

// The squares of the parameter and of its direction, summed by lane.
struct LaneSums {
  double pp[kLanes] = {}, uu[kLanes] = {};
};

// A rule's loops. They are called by pointer, so that reading and writing tiles is compiled once.
template <typename T>
struct TileRule {
  int slot_count;
  bool decay_enters_slots;
  const Adam<T>* adam = nullptr;  // If it is that rule, which alone has a trust ratio.

  virtual void Advance(const Tile<T>& tile) const = 0;
  // The squares of the changes are added to `moved`, unless that is null.
  virtual void AdvanceAndMove(const Tile<T>& tile, double* moved) const = 0;
  virtual void AdvanceAndMove(const SixByteTile<T>& tile, double* moved) const = 0;
  // These serve only a trust ratio.
  virtual void AdvanceAndMeasure(const Tile<T>& tile, LaneSums& sums) const = 0;
  virtual void AdvanceAndMeasure(const SixByteTile<T>& tile, LaneSums& sums) const = 0;
  virtual void Move(const Tile<T>& tile, double* moved) const = 0;
};

// Adds up each leaf's squared changes, if they are wanted, from those of its chunks.
template <typename T>
void ReportChanges(const Step<T>& step, const std::vector<Chunk>& chunks,
                   const std::vector<double>& by_chunk) {
  if (!step.squared_changes) return;
  std::vector<double> by_leaf(step.leaves.size());
  for (size_t k = 0; k < chunks.size(); ++k) by_leaf[chunks[k].leaf] += by_chunk[k];
  std::copy(by_leaf.begin(), by_leaf.end(), step.squared_changes);
}

// Runs a call of an optimizer's kernel, in passes.cc. One that goes by row is in step_by_row.cc.
template <typename T>
void StepLeaves(Call& call, const TileRule<T>& rule);
template <typename T>
void StepByRow(Call& call, const Step<T>& step);

}  // namespace jk
