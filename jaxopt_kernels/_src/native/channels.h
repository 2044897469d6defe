// Maps and sums over an array of shape [rows, channels, run]. With channels last, run is 1.
#pragma once

#include <vector>

#include "handler.h"

namespace jk {

struct Pair {
  double first = 0, second = 0;
};

class Channels {
 public:
  // The call's options are the three sizes.
  explicit Channels(Call& call) : call_(call) {
    const auto sizes = call.options;
    int64_t product = 1;
    bool fits = sizes.size() == 3;
    for (int64_t n : sizes) fits = fits && n > 0 && !__builtin_mul_overflow(product, n, &product);
    call.Require(fits, "the options must be three positive sizes");
    if (fits) rows_ = sizes[0], count_ = sizes[1], run_ = sizes[2];
    lanes_ = run_ == 1 ? 1 : kLanes;
    width_ = std::min({count_, kAccumulators / lanes_, CeilDivide(kChunkSize, run_)});
    // Tall enough that a block's sums are small beside its elements.
    height_ = std::max(CeilDivide(4 * kChunkSize, width_ * run_), CeilDivide(256, run_));
  }

  int64_t count() const { return count_; }
  int64_t size() const { return rows_ * count_ * run_; }
  int64_t FirstOf(int64_t channel) const { return channel * run_; }

  // Calls element(i, channel) for each element i.
  template <typename Element>
  void Map(const Element& element) const {
    ForEachBlock([&](const Block block) {
      for (int64_t row = block.row; row < block.row + block.rows; ++row) {
        const int64_t at = (row * count_ + block.channel) * run_;
        if (run_ == 1) {
          ForEach(block.channels, [=](int64_t k) { element(at + k, block.channel + k); });
          continue;
        }
        for (int64_t k = 0; k < block.channels; ++k) {
          ForEach(run_, [=, at = at + k * run_](int64_t i) { element(at + i, block.channel + k); });
        }
      }
    });
  }

  // For each channel, the sum of the Pairs that terms(i, channel) gives.
  template <typename Terms>
  std::vector<Pair> Sum(const Terms& terms) const {
    std::vector<Pair> sums(CeilDivide(rows_, height_) * count_);
    ForEachBlock([&](const Block block) {
      alignas(64) double first[kAccumulators], second[kAccumulators];
      std::fill_n(first, block.channels * lanes_, 0);
      std::fill_n(second, block.channels * lanes_, 0);
      const int64_t end = block.row + block.rows;
      int64_t row = block.row;
      if (run_ == 1) {
        for (; row + 4 <= end; row += 4) AddRows<4>(terms, block, row, first, second);
        for (; row < end; ++row) AddRows<1>(terms, block, row, first, second);
      }
      for (; row < end; ++row) AddRuns(terms, block, row, first, second);
      Pair* out = &sums[block.row / height_ * count_ + block.channel];
      for (int64_t k = 0; k < block.channels; ++k) {
        out[k] = run_ == 1 ? Pair{first[k], second[k]}
                           : Pair{SumOfLanes(first + k * kLanes), SumOfLanes(second + k * kLanes)};
      }
    });
    for (size_t at = count_; at < sums.size(); at += count_) {
      for (int64_t c = 0; c < count_; ++c) {
        sums[c].first += sums[at + c].first, sums[c].second += sums[at + c].second;
      }
    }
    sums.resize(count_);
    return sums;
  }

 private:
  static constexpr int64_t kAccumulators = 1024;

  struct Block {
    int64_t row, rows, channel, channels;
  };

  template <typename Work>
  void ForEachBlock(const Work& work) const {
    const int64_t across = CeilDivide(count_, width_);
    call_.Run(CeilDivide(rows_, height_) * across, size(), [&](int64_t i) {
      const int64_t row = i / across * height_, channel = i % across * width_;
      work(Block{row, std::min(height_, rows_ - row), channel, std::min(width_, count_ - channel)});
    });
  }

  // Several rows at once, so that the sums are loaded and stored less often.
  template <int kRows, typename Terms>
  void AddRows(const Terms& terms, Block block, int64_t row, double* first, double* second) const {
    ForEach(block.channels, [=, stride = count_](int64_t k) {
      const int64_t c = block.channel + k;
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const Pair pair = terms((row + r) * stride + c, c);
        first[k] += pair.first, second[k] += pair.second;
      }
    });
  }

  template <typename Terms>
  void AddRuns(const Terms& terms, Block block, int64_t row, double* first, double* second) const {
    for (int64_t k = 0; k < block.channels; ++k) {
      const int64_t c = block.channel + k, at = (row * count_ + c) * run_;
      ForEachLane(run_, [=](int64_t i, int lane) {
        const Pair pair = terms(at + i, c);
        first[k * kLanes + lane] += pair.first, second[k * kLanes + lane] += pair.second;
      });
    }
  }

  Call& call_;
  int64_t rows_ = 1, count_ = 1, run_ = 1, lanes_, width_, height_;
};

}  // namespace jk
