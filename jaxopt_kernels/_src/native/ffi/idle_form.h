// Which arithmetic of math/idling.h a call in phase kCatchUp asks for.
#pragma once

#include "leaves.h"

namespace jk {

// Same order as Form in engine/idling.py.
enum FormFlags : int64_t { kCoasts = 1, kFades = 2, kIsAdam = 4, kGivesProducts = 8 };

template <typename T>
struct IdleForm {
  int64_t flags;
  int slot_count;
  T eps;
  int64_t horizon = 0;  // The number of passages in a leaf's history.

  IdleForm(Arguments& call, const Step<T>& step, int slot_count)
      : flags(call.Option("form")),
        slot_count(slot_count),
        eps(Has(kIsAdam) ? call.Number("eps") : 0) {
    const int64_t bytes =
        Has(kIsAdam) ? sizeof(AdamIdling<T>)
                     : Has(kCoasts) * sizeof(Coasting<T>) + Has(kFades) * sizeof(Fading<T>);
    const int slots = Has(kIsAdam) ? 2 : Has(kCoasts) + Has(kFades);
    call.Require(bytes && slots <= slot_count, "the form does not fit the slots");
    if (bytes) horizon = step.history_size / (bytes / sizeof(T));
    call.Require(horizon && horizon <= INT32_MAX && step.apply && !step.by_row,
                 "the history or the call has the wrong form");
  }

  JK_PORTABLE bool Has(FormFlags flag) const { return flags & flag; }
  JK_PORTABLE bool Measures() const { return Has(kGivesProducts) && Has(kIsAdam); }
  JK_PORTABLE bool Moves() const { return Has(kIsAdam) || Has(kCoasts); }
};

}  // namespace jk
