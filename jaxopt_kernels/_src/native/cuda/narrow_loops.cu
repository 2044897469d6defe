// Each rule's dense loops for state in 16 or 8 bits.
#include "passes.h"

namespace jk::cuda {

void LaunchNarrowLoops(Call& call, Pass<float, Elements>& pass, const AnyRule<float>& rule,
                       Grid& left) {
  LaunchLoop<SixBytes>(call, pass, rule, left);
  LaunchLoop<FiveBytes>(call, pass, rule, left);
}

}  // namespace jk::cuda
