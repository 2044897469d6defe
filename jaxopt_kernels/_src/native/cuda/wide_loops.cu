// Each rule's dense loops for float32 state.
#include "passes.h"

namespace jk::cuda {

void LaunchWideLoops(Call& call, Pass<float, Elements>& pass, const AnyRule<float>& rule,
                     Grid& left) {
  LaunchLoop<Float32>(call, pass, rule, left);
  LaunchLoop<NarrowGradients>(call, pass, rule, left);
  LaunchLoop<Masters>(call, pass, rule, left);
}

}  // namespace jk::cuda
