// The operands of an optimizer's kernel. Their Python side is engine/natively.py.
//
// Operands: numbers, [noise key], [each leaf's lr_scale], [its two sums]; then for each leaf
//   its parameter, [master], slots, gradient, [run starts], [its slices' scales].
// A slot is one array of floats, or codes and then ranges.
// A gradient is dense; or ascending ids and their rows; or, in a call that goes by row, terms.
// Results: each leaf's ratio, or its two sums in phase kMeasure; [each leaf's sum of squared
// changes]; then for each leaf
//   [parameter, [master]], slots, [change], [ratio].
#pragma once

#include <vector>

#include "../math/codes.h"
#include "../math/element.h"
#include "storage.h"
#include "terms.h"

namespace jk {

// A split leaf's sums must cross between shards, so its step is two calls.
enum Phase : int64_t { kWhole, kMeasure, kFinish };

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
  kScalesSlices = 2048,  // Its lr_scale is a vector along axis 0.
  kSumsChanges = 4096,   // Set for all leaves of a call, or for none.
};

// What a kernel writes of a leaf. A CUDA launch carries a copy.
struct LeafArrays {
  Storage param, slots[kMaxSlots];
  Runs runs;
  void* change = nullptr;
  int64_t line = 0;  // If its slots are in 8-bit blocks, the elements along which those run.
  uint32_t flags = 0, salt = 0;  // With the call's key, the salt gives the leaf's.
  // Whether a step can go on from slots that it has stored. Otherwise it stores them last.
  bool has_exact_slots = true;

  JK_PORTABLE bool Has(LeafFlags flag) const { return flags & flag; }
};

template <typename T>
struct Leaf : LeafArrays {
  int64_t rows, row_size, id_count = 0;
  int64_t row_blocks = 0;  // If its slots are in 8-bit blocks.
  int element_slots;
  Floats grad;
  Terms terms;
  const int32_t* ids = nullptr;
  const T* slice_scales = nullptr;
  T* ratio = nullptr;

  // Takes its parameter and its state. Without a salt, nothing is rounded stochastically.
  Leaf(Arguments& call, int64_t given_flags, int slot_count, bool apply, const int64_t* given_salt)
      : rows(call.NextRows()), row_size(call.NextRowSize()) {
    flags = given_flags, salt = given_salt ? *given_salt : 0;
    element_slots = Has(kByRow) ? 0 : slot_count;
    const Floats given = call.AnyFloats(size());
    const bool narrow = given.Is16Bit() && std::is_same_v<T, float>;
    call.Require(narrow || (given.dtype == kDtype<T> && !Has(kHasMaster)),
                 "a parameter has the wrong dtype");
    if (apply) call.Overwrite(given);
    param = Storage(given, given_salt ? NoiseFactor(0) : 0);
    if (Has(kHasMaster)) TakeMaster(call, apply);
    const bool in_blocks =
        ffi::ByteWidth(call.NextDtype()) == 1 && element_slots && std::is_same_v<T, float>;
    for (int k = 0; k < slot_count; ++k) {
      if (in_blocks) {
        TakeBlocks(call, k, k + 1 == slot_count);
        continue;
      }
      const Floats slot = call.AnyFloats(Has(kByRow) ? rows : size());
      call.Overwrite(slot);
      slots[k] = Storage(slot, given_salt ? NoiseFactor(1 + k) : 0);
      call.Require(slot.dtype == slots[0].dtype, "a leaf's slots must have one dtype");
    }
    call.Require(given_salt || !(param.NeedsNoise() || in_blocks), "8 bits need noise");
    has_exact_slots = slots[0].IsJust<T>();
  }

  // Takes its other operands and results.
  void TakeGradient(Arguments& call, size_t index) {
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
      const int64_t count = call.NextSize();
      call.Require(!size() || (count && size() % count == 0), "the runs do not fit a leaf");
      runs.starts = call.Input<uint32_t>(count);
      runs.size = count && size() ? size() / count : 1;
    }
    if (Has(kScalesSlices)) {
      call.Require(!Has(kHasTerms), "a leaf that goes by row has one lr_scale");
      slice_scales = call.Input<T>(rows);
    }
    if (Has(kWantsChange)) change = call.Output<T>(size());
    if (Has(kWantsRatio)) ratio = call.Output<T>(1);
  }

  int64_t size() const { return rows * row_size; }

 private:
  void TakeMaster(Arguments& call, bool apply) {
    const ffi::DataType dtype = call.NextDtype();
    const bool is_rest = (dtype == ffi::S8 || dtype == ffi::S16) && param.dtype == ffi::BF16;
    const Floats master = call.Input(is_rest ? dtype : kDtype<T>, size());
    if (apply) call.Overwrite(master);
    param.AddMaster(master);
  }

  // The dtypes of the codes say which format each has. See storage/blocks.py.
  void TakeBlocks(Arguments& call, int k, bool is_last) {
    const bool has_squares = call.NextDtype() == ffi::U8;
    const Floats codes = call.Input(has_squares ? ffi::U8 : ffi::S8, size());
    const int64_t in_line = call.NextLastAxis();
    const Floats ranges = call.Input(ffi::U16, call.NextSize());
    call.Overwrite(codes), call.Overwrite(ranges);
    slots[k] = Storage(codes, NoiseFactor(1 + k)), slots[k].second = ranges.data;
    slots[k].kind = has_squares                               ? Storage::kSquares
                    : !is_last && call.NextDtype() == ffi::U8 ? Storage::kDirections
                                                              : Storage::kSigned;
    const int64_t own = ranges.size ? size() / (ranges.size / in_line) : row_size;
    const bool fits = own >= kShortestLine && row_size % own == 0 && (!k || own == line) &&
                      size() / own * ((own + kBlockSize - 1) / kBlockSize) == ranges.size;
    call.Require(fits || !(size() || ranges.size), "the ranges do not fit a leaf");
    line = own, row_blocks = rows ? ranges.size / rows : 0;
  }
};

template <typename T>
struct StepNumbers {
  T skip = 0, lr = 0, weight_decay = 0, clip_shrink = 1, clip_factor = 1;
};

// The leaves of a call that writes their state, and what they share.
template <typename T>
struct Leaves : StepNumbers<T> {
  int slot_count;
  bool apply;  // Whether parameters move here.
  const uint32_t* noise_key = nullptr;
  const T* lr_scales = nullptr;
  std::vector<Leaf<T>> leaves;

  Leaves(Arguments& call, int slot_count, bool apply) : slot_count(slot_count), apply(apply) {
    this->skip = call.Number("skip");
    const size_t count = call.Options("flags").size(), salts = call.Options("salts").size();
    call.Require(!salts || salts == count, "each leaf needs one salt");
    if (salts) noise_key = call.Input<uint32_t>(1);
    leaves.reserve(count);
  }

  Leaf<T>& TakeLeaf(Arguments& call, int64_t flags) {
    const int64_t* salt = noise_key ? call.Options("salts").begin() + leaves.size() : nullptr;
    return leaves.emplace_back(call, flags, slot_count, apply, salt);
  }

  // These two read an operand, which only a CPU's kernel can do here.
  T LrScale(size_t i) const { return lr_scales ? lr_scales[i] : 1; }
  bool Moves(size_t i) const { return leaves[i].change || (apply && LrScale(i) != 0); }

  std::vector<Terms> AllTerms() const {
    std::vector<Terms> terms;
    for (const Leaf<T>& leaf : leaves) {
      if (leaf.Has(kHasTerms)) terms.push_back(leaf.terms);
    }
    return terms;
  }
};

// One call. Check call.Mismatched() before using it.
template <typename T>
struct Step : Leaves<T> {
  bool by_row, has_terms;
  int64_t phase;
  const T* total_sums = nullptr;
  T* summary;
  T* squared_changes = nullptr;  // Of the rows that have a gradient, before rounding.

  Step(Arguments& call, int slot_count, bool rule_has_ratio)
      : Leaves<T>(call, slot_count, call.Option("apply")),
        by_row(call.Option("by_row")),
        has_terms(Terms::CountIn(call) > 0),
        phase(call.Option("phase")) {
    this->lr = call.Number("lr"), this->weight_decay = call.Number("weight_decay");
    this->clip_shrink = call.OptionalNumber("clip_shrink").value_or(1);
    this->clip_factor = call.OptionalNumber("clip_factor").value_or(1);
    const auto flags = call.Options("flags");
    const size_t count = flags.size();
    call.Require(phase >= kWhole && phase <= kFinish, "there is no such phase");
    call.Require(!by_row || (slot_count == 1 && phase != kMeasure),
                 "this rule or phase has no form by row");
    call.Require(has_terms || !by_row, "the call needs terms");
    if (call.Option("scaled")) this->lr_scales = call.Input<T>(count);
    if (phase == kFinish) total_sums = call.Input<T>(2 * count);
    summary = call.Output<T>(phase == kMeasure ? 2 * count : count);
    if (count && flags[0] & kSumsChanges) squared_changes = call.Output<T>(count);
    for (size_t i = 0; i < count && call.error().success(); ++i) {
      Leaf<T>& leaf = this->TakeLeaf(call, flags[i]);
      leaf.TakeGradient(call, i);
      call.Require(leaf.Has(kByRow) == by_row && leaf.Has(kHasTerms) == has_terms,
                   "a call's leaves must be of one kind");
      call.Require(rule_has_ratio || !leaf.Has(kHasRatio), "this rule's kernel has no trust ratio");
    }
  }
};

}  // namespace jk
