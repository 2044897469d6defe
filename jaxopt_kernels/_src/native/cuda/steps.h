// The kinds of call of an optimizer's kernel, in passes.cu, step_by_row.cu and catch_up.cu.
#pragma once

#include "../ffi/rules.h"
#include "storage.h"

namespace jk::cuda {

template <typename T, typename Cover>
void RunPasses(Call& call, const Step<T>& step, std::vector<Cover> covers, const AnyRule<T>& rule);
template <typename T>
void StepByRow(Call& call, const Step<T>& step, std::vector<Listing> listings);
template <typename T>
void CatchUp(Call& call, const Step<T>& step, const std::vector<Listing>& listings, int slot_count);

}  // namespace jk::cuda
