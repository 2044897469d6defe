// Loops that vectorise, compiled for the instruction set chosen at run time.
#pragma once

#include <algorithm>
#include <cstdint>

// Iterations do not depend on each other, whatever their pointers look like.
#if defined(__clang__)
#define JK_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define JK_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace jk {

// Same order as INSTRUCTION_SETS in library.py.
enum Isa : int32_t { kBaseline, kAvx2, kAvx512 };

inline Isa BestIsa() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return kAvx512;
  if (__builtin_cpu_supports("avx2")) return kAvx2;
#endif
  return kBaseline;
}

// `flatten` inlines the loop, which is then compiled for the wrapper's target.
#if defined(__x86_64__)
template <typename Loop>
__attribute__((target("avx512bw,avx512vl"), flatten)) void RunAvx512(const Loop& loop) {
  loop();
}

template <typename Loop>
__attribute__((target("avx2"), flatten)) void RunAvx2(const Loop& loop) {
  loop();
}
#endif

template <typename Loop>
__attribute__((flatten)) void RunBaseline(const Loop& loop) {
  loop();
}

template <typename Loop>
void RunVectorised([[maybe_unused]] int32_t max_isa, const Loop& loop) {
#if defined(__x86_64__)
  const int32_t isa = std::min<int32_t>(max_isa, BestIsa());
  if (isa == kAvx512) return RunAvx512(loop);
  if (isa == kAvx2) return RunAvx2(loop);
#endif
  RunBaseline(loop);
}

// Calls element(i) for each i below size. It is copied so that stores cannot reach its captures.
template <typename Element>
void ForEach(int64_t size, const Element element) {
  JK_INDEPENDENT
  for (int64_t i = 0; i < size; ++i) element(i);
}

// Sums keep one accumulator per lane of the widest vector, so every instruction set adds alike.
inline constexpr int kLanes = 16;

// Calls element(i, i % kWidth) for each i below size, and before(i) ahead of each full vector.
template <int kWidth, typename Element, typename Before>
void ForEachLane(int64_t size, const Element element, const Before before) {
  int64_t i = 0;
  for (; i + kWidth <= size; i += kWidth) {
    before(i);
    JK_INDEPENDENT
#pragma GCC unroll 1  // Unrolled, it would no longer be a loop to vectorise.
    for (int lane = 0; lane < kWidth; ++lane) element(i + lane, lane);
  }
  for (int lane = 0; i + lane < size; ++lane) element(i + lane, lane);
}

template <typename Element>
void ForEachLane(int64_t size, const Element& element) {
  ForEachLane<kLanes>(size, element, [](int64_t) {});
}

// Adds the lanes in pairs, which takes a few vector operations.
template <typename T>
T FoldLanes(T* lanes) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

inline double SumOfLanes(const double* lanes) {
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
  return sum;
}

}  // namespace jk
