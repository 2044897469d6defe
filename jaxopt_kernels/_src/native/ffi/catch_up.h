// The operands of jk_catch_up, which gives each listed row the idle steps that it has missed. Their
// Python side is tables/idle_rows.py, and tables/history.py keeps the history.
//
// Operands: numbers, [noise key], two counts of steps, each table's history; then for each table
//   its parameter, [master], slots, its rows' steps, the terms that list rows, [run starts].
// Results: each table's products; then for each table
//   its parameter, [master], slots, its rows' steps.
#pragma once

#include "../math/idling.h"
#include "leaves.h"

namespace jk {

// Which arithmetic of math/idling.h applies. Same order as Form in tables/idling.py.
enum FormFlags : int64_t { kCoasts = 1, kFades = 2, kIsAdam = 4, kGivesProducts = 8 };

// What the rows of a call's tables have missed.
template <typename T>
struct History {
  int64_t form;
  T eps;
  const int32_t* steps;  // The steps so far, and the step that the listed rows will stand at.
  int64_t size;          // Of one table's.
  const T* passages;
  int64_t horizon;  // The number of passages in one table's.

  History(Arguments& call, size_t tables, int slot_count)
      : form(call.Option("form")),
        eps(Has(kIsAdam) ? call.Number("eps") : 0),
        steps(call.Input<int32_t>(2)),
        size(call.NextRowSize()),
        passages(call.Input<T>(tables * size)) {
    const int64_t bytes =
        Has(kIsAdam) ? sizeof(AdamIdling<T>)
                     : Has(kCoasts) * sizeof(Coasting<T>) + Has(kFades) * sizeof(Fading<T>);
    const int slots = Has(kIsAdam) ? 2 : Has(kCoasts) + Has(kFades);
    call.Require(bytes && slots <= slot_count, "the form does not fit the slots");
    horizon = bytes ? size / (bytes / sizeof(T)) : 0;
    call.Require(horizon && horizon <= INT32_MAX, "the history does not fit the form");
  }

  JK_PORTABLE bool Has(FormFlags flag) const { return form & flag; }
  JK_PORTABLE bool Measures() const { return Has(kGivesProducts) && Has(kIsAdam); }
  JK_PORTABLE bool Moves() const { return Has(kIsAdam) || Has(kCoasts); }
};

// One call. Check call.Mismatched() before using it.
template <typename T>
struct IdleTables : Leaves<T> {
  History<T> history;
  T* products;
  std::vector<int32_t*> row_steps;

  explicit IdleTables(Arguments& call)
      : Leaves<T>(call, std::clamp<int64_t>(call.Option("slots"), 0, kMaxSlots), /*apply=*/true),
        history(call, call.Options("flags").size(), this->slot_count) {
    const auto flags = call.Options("flags");
    call.Require(call.Option("slots") == this->slot_count, "there are too many slots");
    products = call.Output<T>(flags.size() * kFactors * kFactors);
    for (size_t i = 0; i < flags.size() && call.error().success(); ++i) {
      Leaf<T>& table = this->TakeLeaf(call, (flags[i] & (kHasMaster | kHasRuns)) | kHasTerms);
      const Floats steps = call.Input(ffi::S32, table.rows);
      call.Overwrite(steps);
      row_steps.push_back(static_cast<int32_t*>(steps.data));
      table.TakeGradient(call, i);
    }
  }
};

}  // namespace jk
