// Shares many leaves out among the blocks of one launch, and adds up what the blocks find.
//
// The shares depend only on the shapes, and every sum has one order. So the same input gives the
// same bits, on any GPU.
#pragma once

#include <vector>

#include "packs.h"

namespace jk::cuda {

// The same numbers are in backend/cuda.py, which sizes the scratch.
inline constexpr int kMaxLeaves = 64, kMostBlocksOfLeaf = 16384;
// A block's least share. A listed row takes several loads in turn, so there a thread has one pack.
inline constexpr int64_t kRowShare = kThreads * kPackSize, kDenseShare = 4 * kRowShare;

JK_PORTABLE int64_t CeilDivide(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Range {
  int64_t begin, end;
};

// One of the `count` blocks of a leaf.
struct Share {
  int leaf, index, count;

  // This block's part of `size` things. It begins at a multiple of `unit`.
  JK_DEVICE Range Of(int64_t size, int64_t unit = kRowShare) const {
    const int64_t length = CeilDivide(size, unit * count) * unit, begin = index * length;
    return {std::min(begin, size), std::min(begin + length, size)};
  }

  // Calls visit(Width, first element) for each pack of this block that falls to a thread.
  template <typename T, typename Visit>
  JK_DEVICE void ForEachPack(int64_t size, bool packs, int thread, const Visit& visit) const {
    auto [i, end] = Of(size);
    if constexpr (std::is_same_v<T, float>) {
      const int64_t packed = packs ? end - (end - i) % kPackSize : i;
      JK_UNROLL_BY(1)
      for (i += kPackSize * thread; i < packed; i += kPackSize * kThreads) {
        visit(Width<kPackSize>(), i);
      }
      i = packed;
    }
    JK_UNROLL_BY(1)
    for (i += thread; i < end; i += kThreads) visit(Width<1>(), i);
  }
};

class Grid {
 public:
  static int BlocksFor(int64_t size, int64_t least_share) {
    return static_cast<int>(std::min<int64_t>(CeilDivide(size, least_share), kMostBlocksOfLeaf));
  }

  void Add(int64_t size, int64_t least_share) {
    first_[leaves_ + 1] = blocks() + BlocksFor(size, least_share);
    ++leaves_;
  }

  JK_PORTABLE int blocks() const { return first_[leaves_]; }
  JK_DEVICE Range BlocksOf(int leaf) const { return {first_[leaf], first_[leaf + 1]}; }

  JK_DEVICE Share Find(int block) const {
    int leaf = 0;
    JK_UNROLL
    for (int stride = kMaxLeaves / 2; stride; stride /= 2) {
      if (leaf + stride < leaves_ && first_[leaf + stride] <= block) leaf += stride;
    }
    return {leaf, block - first_[leaf], first_[leaf + 1] - first_[leaf]};
  }

 private:
  int leaves_ = 0, first_[kMaxLeaves + 1] = {};
};

// Calls use(first, count) for each batch that fits one launch.
template <typename Item, typename Use>
void InBatches(const std::vector<Item>& items, const Use& use) {
  for (size_t at = 0; at < items.size(); at += kMaxLeaves) {
    use(&items[at], static_cast<int>(std::min<size_t>(items.size() - at, kMaxLeaves)));
  }
}

// N sums over a block's threads, in shared memory.
template <typename T, int N>
struct BlockSums {
  T terms[N][kThreads];

  // Each thread calls add(thread, its N sums).
  template <typename Add>
  JK_DEVICE void Gather(const Add& add) {
    constexpr int kFold = 16;
    static_assert(kFold * kFold == kThreads && N <= kFold);
    EachThread([&](int thread) {
      T sums[N] = {};
      add(thread, sums);
      ForEachIndex<N>([&](int n) { terms[n][thread] = sums[n]; });
    });
    JK_UNROLL
    for (int left = kFold; left; left /= kFold) {
      EachThread([&](int thread) {
        if (thread >= N * left) return;
        T* own = terms[thread / left] + thread % left;
        T sum = 0;
        ForEachIndex<kFold>([&](int k) { sum += own[k * left]; });
        *own = sum;
      });
    }
  }

  JK_DEVICE T operator[](int n) const { return terms[n][0]; }

  // Leaves what this block has gathered for a later launch.
  JK_DEVICE void Leave(double* partials, int block) const {
    EachThread([&](int n) {
      if (n < N) partials[int64_t{block} * N + n] = (*this)[n];
    });
  }

  // Gathers what these blocks have left.
  JK_DEVICE void Collect(const double* partials, Range blocks) {
    Gather([&](int thread, T* sums) {
      for (int64_t block = blocks.begin + thread; block < blocks.end; block += kThreads) {
        ForEachIndex<N>([&](int n) { sums[n] += partials[block * N + n]; });
      }
    });
  }
};

// The first index in the range whose value is not below `value`.
template <typename Value>
JK_DEVICE int64_t LowerBound(const Value* values, Range range, int64_t value) {
  while (range.begin < range.end) {
    const int64_t middle = (range.begin + range.end) / 2;
    range = values[middle] < value ? Range{middle + 1, range.end} : Range{range.begin, middle};
  }
  return range.begin;
}

}  // namespace jk::cuda
