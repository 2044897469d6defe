// The operands of an optimizer's kernel. Their Python side is engine/natively.py.
//
// Operands: numbers, [noise key], [each leaf's lr_scale], [each leaf's two sums], [two counts of
// steps, and each leaf's history]; then for each leaf
//   its parameter, [master], slots, [its rows' steps], gradient, [run starts], [its slices'
//   scales].
// A gradient is dense; or ascending ids and their rows; or, in a call that goes by row, terms.
// Results: each leaf's ratio, its two sums in phase kMeasure, or its products in phase kCatchUp;
// then for each leaf
//   [parameter, [master]], slots, [its rows' steps], [change], [ratio].
#pragma once

#include <vector>

#include "../math/idling.h"
#include "../math/rounding.h"
#include "terms.h"

namespace jk {

// A split leaf's sums must cross between shards, so its step is two calls.
enum Phase : int64_t { kWhole, kMeasure, kFinish, kCatchUp };

enum LeafFlags : int64_t {
  kHasMaster = 1,
  kIsSparse = 2,
  kDecays = 4,
  kHasRatio = 8,
  kIsClipped = 16,
  kRoundsClipped = 32,  // A clipped gradient is rounded to the format that it came in.
  kHasRuns = 64,
  kWantsChange = 128,
  kWantsRatio = 256,
  kByRow = 512,  // Its slots have one value for each row.
  kHasTerms = 1024,
  kScalesSlices = 2048,  // Its lr_scale is a vector along axis 0. Only for a CPU.
};

template <typename T>
struct Leaf {
  int64_t flags, rows, row_size, id_count = 0, run_count = 0;
  Floats param, grad, slots[kMaxSlots];
  Terms terms;
  int32_t* row_steps = nullptr;
  int element_slots;
  T *master = nullptr, *change = nullptr, *ratio = nullptr;
  const int32_t* ids = nullptr;
  // A shard is equally long runs of the whole leaf. Noise follows the index in the whole.
  const uint32_t* run_starts = nullptr;
  const T* slice_scales = nullptr;
  uint32_t salts[1 + kMaxSlots] = {};  // The parameter's, then each slot's.
  // These two follow from the values of operands, which only a CPU's kernel can read here.
  uint32_t noise_keys[1 + kMaxSlots] = {};
  T lr_scale = 1;
  bool has_other_slots = false;  // Whether the slots are stored in a format other than T.

  Leaf(Arguments& call, size_t index, int64_t flags, int slot_count, bool apply, bool catches_up)
      : flags(flags),
        rows(call.NextRows()),
        row_size(call.NextRowSize()),
        param(call.AnyFloats(call.NextSize())),
        element_slots(Has(kByRow) ? 0 : slot_count) {
    const bool narrow = param.Is16Bit() && std::is_same_v<T, float>;
    call.Require(narrow || (param.dtype == kDtype<T> && !Has(kHasMaster)),
                 "a parameter has the wrong dtype");
    if (apply) call.Overwrite(param);
    if (Has(kHasMaster)) {
      const Floats array = call.Input(kDtype<T>, size());
      if (apply) call.Overwrite(array);
      master = static_cast<T*>(array.data);
    }
    for (int k = 0; k < slot_count; ++k) {
      call.Overwrite(slots[k] = call.AnyFloats(Has(kByRow) ? rows : size()));
      call.Require(slots[k].dtype == slots[0].dtype, "a leaf's slots must have one dtype");
    }
    has_other_slots = slots[0].dtype != kDtype<T>;
    if (catches_up) {
      const Floats array = call.Input(ffi::S32, rows);
      call.Overwrite(array);
      row_steps = static_cast<int32_t*>(array.data);
    }
    if (Has(kHasTerms)) {
      terms = Terms(call, index);
      call.Require(terms.num_rows == rows && terms.row_size == row_size,
                   "a gradient has the wrong shape");
      grad.dtype = terms.values.dtype;
    } else if (Has(kIsSparse)) {
      ids = call.Input<int32_t>(id_count = call.NextSize());
      grad = call.Input(kDtype<T>, id_count * row_size);
    } else {
      grad = call.AnyFloats(size());
    }
    if (Has(kHasRuns)) {
      run_starts = call.Input<uint32_t>(run_count = call.NextSize());
      call.Require(!size() || (run_count && size() % run_count == 0), "the runs do not fit a leaf");
    }
    if (Has(kScalesSlices)) {
      call.Require(!Has(kHasTerms), "a leaf that goes by row has one lr_scale");
      slice_scales = call.Input<T>(rows);
    }
    if (Has(kWantsChange)) change = call.Output<T>(size());
    if (Has(kWantsRatio)) ratio = call.Output<T>(1);
  }

  int64_t size() const { return param.size; }
  bool Has(LeafFlags flag) const { return flags & flag; }
  bool Moves(bool apply) const { return change || (apply && lr_scale); }
};

template <typename T>
struct StepNumbers {
  T skip, lr, weight_decay, clip_shrink, clip_factor;

  static StepNumbers Of(Arguments& call) {
    return {T(call.Number("skip")), T(call.Number("lr")), T(call.Number("weight_decay")),
            T(call.OptionalNumber("clip_shrink").value_or(1)),
            T(call.OptionalNumber("clip_factor").value_or(1))};
  }
};

// One call. Check call.Mismatched() before using it.
template <typename T>
struct Step : StepNumbers<T> {
  bool apply, stochastic, by_row, has_terms;
  int64_t phase;
  const uint32_t* noise_key = nullptr;
  const T *lr_scales = nullptr, *total_sums = nullptr;
  // In phase kCatchUp: the steps so far, and the step that the listed rows are said to stand at.
  const int32_t* steps = nullptr;
  const T* history = nullptr;
  int64_t history_size = 0;  // Of one leaf.
  T* summary;
  int64_t summary_size;  // Of one leaf.
  std::vector<Leaf<T>> leaves;

  Step(Arguments& call, int slot_count)
      : StepNumbers<T>(StepNumbers<T>::Of(call)),
        apply(call.Option("apply")),
        stochastic(call.Options("salts").size() > 0),
        by_row(call.Option("by_row")),
        has_terms(Terms::CountIn(call) > 0),
        phase(call.Option("phase")) {
    const auto flags = call.Options("flags"), salts = call.Options("salts");
    const size_t count = flags.size(), arrays = 1 + slot_count;
    call.Require(phase >= kWhole && phase <= kCatchUp, "there is no such phase");
    call.Require(!stochastic || salts.size() == count * arrays, "each array needs one salt");
    call.Require(!by_row || (slot_count == 1 && phase != kMeasure),
                 "this rule or phase has no form by row");
    call.Require(has_terms || !(by_row || phase == kCatchUp), "the call needs terms");
    if (stochastic) noise_key = call.Input<uint32_t>(1);
    if (call.Option("scaled")) lr_scales = call.Input<T>(count);
    if (phase == kFinish) total_sums = call.Input<T>(2 * count);
    if (phase == kCatchUp) {
      steps = call.Input<int32_t>(2);
      history = call.Input<T>(count * (history_size = call.NextRowSize()));
    }
    summary_size = phase == kCatchUp ? kFactors * kFactors : phase == kMeasure ? 2 : 1;
    summary = call.Output<T>(count * summary_size);
    leaves.reserve(count);
    for (size_t i = 0; i < count && call.error().success(); ++i) {
      Leaf<T>& leaf = leaves.emplace_back(call, i, flags[i], slot_count, apply, phase == kCatchUp);
      call.Require(leaf.Has(kByRow) == by_row && leaf.Has(kHasTerms) == has_terms,
                   "a call's leaves must be of one kind");
      if (stochastic) std::copy_n(salts.begin() + i * arrays, arrays, leaf.salts);
    }
  }
};

}  // namespace jk
