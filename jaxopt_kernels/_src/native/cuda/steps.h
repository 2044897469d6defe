// The kinds of call of an optimizer's kernel, in passes.cu and step_by_row.cu.
#pragma once

#include "../ffi/rules.h"
#include "storage.h"

namespace jk::cuda {

template <typename T, typename Cover>
void RunPasses(Call& call, const Step<T>& step, std::vector<Cover> covers, const AnyRule<T>& rule);
template <typename T>
void StepByRow(Call& call, const Step<T>& step, std::vector<Listing> listings);

}  // namespace jk::cuda
