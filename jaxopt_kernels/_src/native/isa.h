// Runs a loop compiled for the instruction set chosen at run time.
#pragma once

#include <algorithm>
#include <cstdint>

namespace jk {

// Same order as INSTRUCTION_SETS in library.py.
enum Isa : int32_t { kBaseline, kAvx2, kAvx512 };

inline Isa BestIsa() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return kAvx512;
  if (__builtin_cpu_supports("avx2")) return kAvx2;
#endif
  return kBaseline;
}

// `flatten` inlines the loop, which is then compiled for the wrapper's target.
#if defined(__x86_64__)
template <typename Loop>
__attribute__((target("avx512f"), flatten)) void RunAvx512(const Loop& loop) { loop(); }

template <typename Loop>
__attribute__((target("avx2"), flatten)) void RunAvx2(const Loop& loop) { loop(); }
#endif

template <typename Loop>
void RunVectorised([[maybe_unused]] int32_t max_isa, const Loop& loop) {
#if defined(__x86_64__)
  const int32_t isa = std::min<int32_t>(max_isa, BestIsa());
  if (isa == kAvx512) return RunAvx512(loop);
  if (isa == kAvx2) return RunAvx2(loop);
#endif
  loop();
}

}  // namespace jk
