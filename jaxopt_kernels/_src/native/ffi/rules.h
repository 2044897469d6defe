// The rules that have kernels, on every platform.
#pragma once

#include <variant>

#include "../math/adagrad.h"
#include "../math/adam.h"
#include "../math/momentum.h"
#include "../math/rmsprop.h"
#include "exports.h"

namespace jk {

// A new rule needs only its place here. The forms of one rule stand together.
template <typename T>
using AnyRule =
    std::variant<Momentum<T>, Adagrad<T>, Adam<T>, RmsProp<T, false, false>,
                 RmsProp<T, false, true>, RmsProp<T, true, false>, RmsProp<T, true, true>>;

inline constexpr size_t kRuleCount = std::variant_size_v<AnyRule<float>>;

template <typename T, size_t kIndex>
using RuleAt = std::variant_alternative_t<kIndex, AnyRule<T>>;

// Calls Stepper<T, rule>::Run(call), in the precision and the form that the call asks for.
template <typename Call, template <typename, typename> class Stepper, size_t kIndex>
void StepBy(Call& call) {
  if constexpr (kIndex + 1 < kRuleCount) {
    if (!RuleAt<float, kIndex>::IsMeant(call)) return StepBy<Call, Stepper, kIndex + 1>(call);
  }
  call.IsDouble() ? Stepper<double, RuleAt<double, kIndex>>::Run(call)
                  : Stepper<float, RuleAt<float, kIndex>>::Run(call);
}

template <typename Call, template <typename, typename> class Stepper, size_t kIndex = 0>
bool ExportRules() {
  static_assert(RuleAt<float, kIndex>::kSlots <= kMaxSlots);
  for (const char* name : RuleAt<float, kIndex>::kKernels) {
    Export(name, Call::template Handler<StepBy<Call, Stepper, kIndex>>);
  }
  if constexpr (kIndex + 1 < kRuleCount) ExportRules<Call, Stepper, kIndex + 1>();
  return true;
}

}  // namespace jk
