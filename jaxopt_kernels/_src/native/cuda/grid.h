// Shares many leaves out among the blocks of one launch, and adds up what the blocks find.
//
// The shares depend only on the shapes, and every sum has one order. So the same input gives the
// same bits, on any GPU.
#pragma once

#include <vector>

#include "packs.h"

namespace jk::cuda {

// The same numbers are in backend/cuda.py, which sizes the scratch.
inline constexpr int kMaxLeaves = 64, kMostBlocksOfLeaf = 8192;
// A block's least share of a dense leaf: enough to pay for finding the leaf and its numbers.
inline constexpr int64_t kDenseShare = 8192;

JK_PORTABLE int64_t CeilDivide(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline int BlocksFor(int64_t size, int64_t least_share) {
  return static_cast<int>(std::min<int64_t>(CeilDivide(size, least_share), kMostBlocksOfLeaf));
}

struct Range {
  int64_t begin, end;
};

// One of the `count` blocks of a leaf.
struct Share {
  int leaf, index, count;

  // This block's part of `size` things. It begins at a multiple of `unit`.
  JK_DEVICE Range Of(int64_t size, int64_t unit) const {
    const int64_t length = CeilDivide(size, unit * count) * unit, begin = index * length;
    return {std::min(begin, size), std::min(begin + length, size)};
  }
};

class Grid {
 public:
  // Gives the next leaf that many blocks.
  void Add(int count) {
    first_[leaves_ + 1] = blocks() + count;
    ++leaves_;
  }

  // Moves the leaves for which takes(leaf) holds to a grid of their own.
  template <typename Takes>
  Grid Take(const Takes& takes) {
    Grid taken, left;
    for (int leaf = 0; leaf < leaves_; ++leaf) {
      const int count = first_[leaf + 1] - first_[leaf], own = count && takes(leaf) ? count : 0;
      taken.Add(own), left.Add(count - own);
    }
    *this = left;
    return taken;
  }

  JK_PORTABLE int leaves() const { return leaves_; }
  JK_PORTABLE int blocks() const { return first_[leaves_]; }
  JK_DEVICE Range BlocksOf(int leaf) const { return {first_[leaf], first_[leaf + 1]}; }
  JK_DEVICE int BlockOf(Share share) const { return first_[share.leaf] + share.index; }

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

// N sums for each block of a grid, which a later launch adds up for each leaf.
struct Partials {
  double* sums = nullptr;  // Null if none are wanted.
  Grid grid = {};
};

// N sums over a block's threads, in shared memory.
template <typename T, int N>
class BlockSums {
 public:
  // Each thread calls add(thread, its N sums).
  template <typename Add>
  JK_DEVICE void Gather(const Add& add) {
    Put(add), Fold();
  }

  JK_DEVICE T operator[](int n) const { return terms_[n][0]; }

  // Gathers, and leaves the sums for a later launch if it wants them.
  template <typename Add>
  JK_DEVICE void Leave(const Partials& partials, Share share, const Add& add) {
    Put(add);
    if (!partials.sums) return;
    Fold();
    EachThread([&](int n) {
      if (n < N) partials.sums[partials.grid.BlockOf(share) * N + n] = (*this)[n];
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

  // The same for a leaf's blocks, of which a skipped step has none.
  JK_DEVICE void Collect(const Partials& partials, int leaf, bool skipped) {
    Collect(partials.sums, partials.sums && !skipped ? partials.grid.BlocksOf(leaf) : Range{0, 0});
  }

 private:
  template <typename Add>
  JK_DEVICE void Put(const Add& add) {
    EachThread([&](int thread) {
      T sums[N] = {};
      add(thread, sums);
      ForEachIndex<N>([&](int n) { terms_[n][thread] = sums[n]; });
    });
  }

  JK_DEVICE void Fold() {
    constexpr int kFold = 16;
    static_assert(kFold * kFold == kThreads && N <= kFold);
    JK_UNROLL
    for (int left = kFold; left; left /= kFold) {
      EachThread([&](int thread) {
        if (thread >= N * left) return;
        T* own = terms_[thread / left] + thread % left;
        T sum = 0;
        ForEachIndex<kFold>([&](int k) { sum += own[k * left]; });
        *own = sum;
      });
    }
  }

  T terms_[N][kThreads];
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
