// Which rule's arithmetic a call asks for, and in which precision.
#pragma once

#include "../math/adagrad.h"
#include "../math/adam.h"
#include "arguments.h"

namespace jk {

// Each calls Stepper<T, Rule>::Run(call).
template <template <typename, typename> class Stepper, template <typename> class Rule,
          typename Call>
void StepBy(Call& call) {
  call.IsDouble() ? Stepper<double, Rule<double>>::Run(call)
                  : Stepper<float, Rule<float>>::Run(call);
}

template <bool kCentered, bool kHasVelocity>
struct RmsPropForm {
  template <typename T>
  using Rule = RmsProp<T, kCentered, kHasVelocity>;
};

template <template <typename, typename> class Stepper, typename Call>
void StepByRmsProp(Call& call) {
  const bool centered = call.Option("centered"), velocity = call.Option("has_velocity");
  if (centered && velocity) return StepBy<Stepper, RmsPropForm<true, true>::Rule>(call);
  if (centered) return StepBy<Stepper, RmsPropForm<true, false>::Rule>(call);
  if (velocity) return StepBy<Stepper, RmsPropForm<false, true>::Rule>(call);
  StepBy<Stepper, RmsPropForm<false, false>::Rule>(call);
}

}  // namespace jk
