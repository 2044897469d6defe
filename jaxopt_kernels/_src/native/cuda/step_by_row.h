// Adagrad with one sum of squares for each row.
#pragma once

#include "storage.h"

namespace jk::cuda {

template <typename T>
void StepByRow(Call& call, const Step<T>& step, std::vector<Listing> listings);

}  // namespace jk::cuda
