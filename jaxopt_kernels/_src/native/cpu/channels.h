// Maps and sums over an array of shape [rows, channels, run]. With channels last, run is 1.
#pragma once

#include <vector>

#include "large_results.h"

namespace jk {

template <typename T>
struct Pair {
  T first = 0, second = 0;
};

class Channels {
 public:
  // The option `sizes` has the three sizes.
  explicit Channels(Call& call) : call_(call) {
    const auto sizes = call.Options("sizes");
    int64_t product = 1;
    bool fits = sizes.size() == 3;
    for (int64_t n : sizes) fits = fits && n > 0 && !__builtin_mul_overflow(product, n, &product);
    call.Require(fits, "sizes must be three positive numbers");
    if (fits) rows_ = sizes[0], count_ = sizes[1], run_ = sizes[2];
    lanes_ = run_ == 1 ? 1 : kLanes;
    width_ = std::min({count_, kAccumulators / lanes_, CeilDivide(kChunkSize, run_)});
    // Tall enough that a block's sums are small beside its elements.
    height_ = std::max(CeilDivide(kChunkSize, width_ * run_), CeilDivide(256, run_));
  }

  int64_t count() const { return count_; }
  int64_t size() const { return rows_ * count_ * run_; }
  int64_t FirstOf(int64_t channel) const { return channel * run_; }

  // Sets each out[i] to element(i, channel).
  template <typename Stored, typename Element>
  void Map(Stored* out, const Element& element) const {
    MapPages(call_, out, size() * sizeof(Stored));
    const bool streams = ShouldStream(out, size() * sizeof(Stored));
    const int64_t span = run_ == 1 ? count_ : run_, tile_size = streams ? kStreamed : kChunkSize;
    const int64_t chunks = CeilDivide(size(), kChunkSize);
    call_.Run(chunks, size(), [&](int64_t task) {
      // From the end, which the caches still hold after a Sum.
      const int64_t begin = (chunks - 1 - task) * kChunkSize;
      const int64_t end = std::min(begin + kChunkSize, size());
      int64_t in_span = begin % span, channel = begin / run_ % count_;
      alignas(64) Stored buffer[kStreamed];
      for (int64_t tile = begin; tile < end; tile += tile_size) {
        const int64_t stop = std::min(tile + tile_size, end);
        for (int64_t at = tile, n; at < stop; at += n) {
          n = std::min(stop - at, span - in_span);
          Stored* to = streams ? buffer + (at - tile) : out + at;
          if (run_ == 1) {
            ForEach(n, [=](int64_t k) { to[k] = element(at + k, in_span + k); });
          } else {
            ForEach(n, [=](int64_t k) { to[k] = element(at + k, channel); });
          }
          if ((in_span += n) < span) continue;
          in_span = 0;
          if (++channel == count_) channel = 0;
        }
        if (streams) Stream(out + tile, buffer, (stop - tile) * sizeof(Stored));
      }
      if (streams) EndStream();
    });
  }

  // For each channel, the sum of the Pairs that terms(i, channel) gives.
  template <typename Terms>
  std::vector<Pair<double>> Sum(const Terms& terms) const {
    std::vector<Pair<double>> sums(CeilDivide(rows_, height_) * count_);
    ForEachBlock([&](const Block block) {
      alignas(64) double first[kAccumulators], second[kAccumulators];
      std::fill_n(first, block.channels * lanes_, 0);
      std::fill_n(second, block.channels * lanes_, 0);
      const int64_t end = block.row + block.rows;
      int64_t row = block.row;
      if (run_ == 1) {
        const int64_t quarter = block.rows / 4;
        for (; row < block.row + quarter; ++row)
          AddRows<4>(terms, block, row, quarter, first, second);
        for (row += 3 * quarter; row < end; ++row) AddRows<1>(terms, block, row, 0, first, second);
      }
      for (; row < end; ++row) AddRuns(terms, block, row, first, second);
      Pair<double>* out = &sums[block.row / height_ * count_ + block.channel];
      for (int64_t k = 0; k < block.channels; ++k) {
        out[k].first = run_ == 1 ? first[k] : SumOfLanes(first + k * kLanes);
        out[k].second = run_ == 1 ? second[k] : SumOfLanes(second + k * kLanes);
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
  static constexpr int64_t kAccumulators = 1024, kShortSum = 512, kStreamed = 128;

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

  // Several distant rows at once: the sums are stored less often, and memory serves several
  // streams faster than one.
  template <int kRows, typename Terms>
  void AddRows(const Terms& terms, Block block, int64_t row, int64_t apart, double* first,
               double* second) const {
    ForEach(block.channels, [=, stride = count_](int64_t k) {
      const int64_t c = block.channel + k;
      auto sum = terms(row * stride + c, c);
#pragma GCC unroll 4
      for (int r = 1; r < kRows; ++r) {
        const auto pair = terms((row + r * apart) * stride + c, c);
        sum.first += pair.first, sum.second += pair.second;
      }
      first[k] += sum.first, second[k] += sum.second;
    });
  }

  template <typename Terms>
  void AddRuns(const Terms& terms, Block block, int64_t row, double* first, double* second) const {
    for (int64_t k = 0; k < block.channels; ++k) {
      const int64_t c = block.channel + k, begin = (row * count_ + c) * run_;
      const int64_t end = begin + run_ / kLanes * kLanes;
      double *firsts = first + k * kLanes, *seconds = second + k * kLanes;
      // Only a few terms are summed in the terms' own precision.
      for (int64_t at = begin; at < end; at += kShortSum) {
        decltype(terms(0, 0).first) a[kLanes] = {}, b[kLanes] = {};
        ForEachLane(std::min(kShortSum, end - at) / kLanes * kLanes,
                    [&, terms](int64_t i, int lane) {
                      const auto pair = terms(at + i, c);
                      a[lane] += pair.first, b[lane] += pair.second;
                    });
        ForEach(kLanes, [&](int64_t lane) { firsts[lane] += a[lane], seconds[lane] += b[lane]; });
      }
      // Apart from the lanes, since reading a vector stalls after one of its lanes is written.
      for (int64_t i = end; i < begin + run_; ++i) {
        const auto pair = terms(i, c);
        *firsts += pair.first, *seconds += pair.second;
      }
    }
  }

  Call& call_;
  int64_t rows_ = 1, count_ = 1, run_ = 1, lanes_, width_, height_;
};

}  // namespace jk
