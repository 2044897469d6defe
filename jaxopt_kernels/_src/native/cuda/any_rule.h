// One of the rules, chosen at run time.
//
// Nearly all of a kernel's code reads and writes, so one kernel for all rules compiles several
// times as fast as one for each. All threads take the same branch.
#pragma once

#include <variant>

#include "../ffi/rules.h"
#include "call.h"

namespace jk::cuda {

template <typename T>
using AnyRule =
    std::variant<Momentum<T>, Adagrad<T>, Adam<T>, RmsProp<T, false, false>,
                 RmsProp<T, false, true>, RmsProp<T, true, false>, RmsProp<T, true, true>>;

// Calls use(rule), with its numbers looked up. std::visit would call through host pointers.
template <size_t kIndex = 0, typename T, typename Use>
JK_DEVICE void WithRule(const AnyRule<T>& stand_in, const T* numbers, const Use& use) {
  if constexpr (kIndex < std::variant_size_v<AnyRule<T>>) {
    if (const auto* rule = std::get_if<kIndex>(&stand_in)) return use(LookUpAll(*rule, numbers));
    WithRule<kIndex + 1>(stand_in, numbers, use);
  }
}

}  // namespace jk::cuda
