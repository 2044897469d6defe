// AdamW and LAMB on bfloat16 weights and gradients, with 8 bits of master and of each moment.
#pragma once

#include "storage.h"

namespace jk {

// Whether StepFiveBytes can take this pass. TileWalk takes any, to the same bits but more slowly.
bool IsFiveBytes(const Leaf<float>& leaf, const Pass& pass);

// Adds to `sums` if the pass measures. Otherwise it adds the squared changes to `moved`, if given.
void StepFiveBytes(int32_t max_isa, const Adam<float>& rule, const Step<float>& step,
                   const Chunk& chunk, float ratio, LaneSums* sums, double* moved);

}  // namespace jk
