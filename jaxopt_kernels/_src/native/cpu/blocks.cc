#include "blocks.h"

namespace jk {
namespace {

// Calls element(i) for each element of a block.
template <typename Element>
void ForEachIn(int64_t start, int64_t length, const Element element) {
  JK_INDEPENDENT
#pragma GCC unroll 1  // Unrolled, it would no longer be a loop to vectorise.
  for (int64_t i = 0; i < length; ++i) element(start + i);
}

int32_t LargestSize(const float* x, int64_t start, int64_t length) {
  int32_t top = 0;
  ForEachIn(start, length, [&](int64_t i) { top = std::max(top, SizeOf(x[i])); });
  return top;
}

}  // namespace

void TileBlocks::Decode(int64_t at, int64_t size, Slots& values) {
  Locate(at, size);
  RunVectorised(max_isa_, [&] {
    for (int k = 0; k < slot_count_; ++k) {
      if (slots_[k].kind == Storage::kDirections) {
        DecodePair(k, values[k], values[k + 1]), ++k;
      } else if (slots_[k].kind == Storage::kSquares) {
        DecodeAlone<Squares>(k, values[k]);
      } else {
        DecodeAlone<Signed>(k, values[k]);
      }
    }
  });
}

void TileBlocks::Encode(const uint32_t* hashes, Slots& values) {
  RunVectorised(max_isa_, [&] {
    for (int k = 0; k < slot_count_; ++k) {
      if (slots_[k].kind == Storage::kDirections) {
        EncodePair(k, hashes, values[k], values[k + 1]), ++k;
      } else if (slots_[k].kind == Storage::kSquares) {
        FindSquaresRanges(k, values[k]), EncodeAlone<Squares>(k, hashes, values[k]);
      } else {
        FindSignedRanges(k, values[k]), EncodeAlone<Signed>(k, hashes, values[k]);
      }
    }
    for (int k = 0; k < slot_count_; ++k) ClearSpoiled(k);
  });
}

void TileBlocks::Locate(int64_t at, int64_t size) {
  at_ = at;
  if (line_ % kBlockSize == 0) {
    first_block_ = at / kBlockSize, block_count_ = size / kBlockSize;
    return;
  }
  first_block_ = at / line_ * CeilDivide(line_, kBlockSize) + at % line_ / kBlockSize;
  starts_[block_count_ = 0] = 0;
  for (int64_t done = 0, left = line_ - at % line_; done < size;) {
    const int64_t length = std::min<int64_t>(left, kBlockSize);
    starts_[++block_count_] = done += length;
    left = left > length ? left - length : line_;
  }
}

// Calls visit(block's index, its start, its length). Whole blocks get a loop of their own.
template <typename Visit>
void TileBlocks::ForEachBlock(const Visit visit) const {
  const bool are_whole = line_ % kBlockSize == 0;
  for (int64_t b = 0, count = block_count_; b < count; ++b) {
    const int64_t start = are_whole ? b * kBlockSize : starts_[b];
    if (are_whole || starts_[b + 1] - start == kBlockSize) {
      visit(b, start, kBlockSize);
    } else {
      visit(b, start, starts_[b + 1] - start);
    }
  }
}

template <typename Format>
void TileBlocks::DecodeAlone(int k, float* x) const {
  ForEachBlock([=, slot = Of<Format>(k)](int64_t b, int64_t start, int64_t length) {
    const Format format(slot.ranges[b]);
    ForEachIn(start, length, [=](int64_t i) { x[i] = format.Decode(slot.codes[i]); });
  });
}

void TileBlocks::DecodePair(int k, float* m, float* v) const {
  const auto means = Of<Directions>(k);
  const auto squares = Of<Squares>(k + 1);
  ForEachBlock([=](int64_t b, int64_t start, int64_t length) {
    const Directions of_m(means.ranges[b]);
    const Squares of_v(squares.ranges[b]);
    ForEachIn(start, length, [=](int64_t i) {
      const float square = v[i] = of_v.Decode(squares.codes[i]);
      m[i] = of_m.Decode(means.codes[i], square);
    });
  });
}

void TileBlocks::FindSquaresRanges(int k, const float* x) const {
  uint32_t tops[kMostBlocks], leasts[kMostBlocks];
  ForEachBlock([&](int64_t b, int64_t start, int64_t length) {
    uint32_t top = 0, least = UINT32_MAX;
    ForEachIn(start, length, [&](int64_t i) {
      top = std::max(top, BitCast<uint32_t>(x[i]));
      least = std::min(least, BitCast<uint32_t>(x[i]));
    });
    tops[b] = top, leasts[b] = least;
  });
  ForEach(block_count_, [&, ranges = Of<Squares>(k).ranges](int64_t b) {
    ranges[b] = Squares::Range(tops[b], leasts[b]);
  });
}

void TileBlocks::FindSignedRanges(int k, const float* x) const {
  int32_t tops[kMostBlocks], sums[kMostBlocks];
  ForEachBlock([&](int64_t b, int64_t start, int64_t length) {
    const int32_t top = tops[b] = LargestSize(x, start, length);
    int32_t sum = (kBlockSize - length) * Signed::Eighths(x[start + length - 1], top);
    ForEachIn(start, length, [&](int64_t i) { sum += Signed::Eighths(x[i], top); });
    sums[b] = sum;
  });
  ForEach(block_count_, [&, ranges = Of<Signed>(k).ranges](int64_t b) {
    ranges[b] = Signed::Range(tops[b], sums[b]);
  });
}

template <typename Format>
void TileBlocks::EncodeAlone(int k, const uint32_t* hashes, const float* x) const {
  ForEachBlock([=, slot = Of<Format>(k)](int64_t b, int64_t start, int64_t length) {
    const Format format(slot.ranges[b]);
    ForEachIn(start, length, [=](int64_t i) {
      slot.codes[i] = format.Encode(x[i], hashes[i] * slot.noise_factor);
    });
  });
}

void TileBlocks::EncodePair(int k, const uint32_t* hashes, float* m, const float* v) const {
  FindSquaresRanges(k + 1, v);
  int32_t tops[kMostBlocks];
  ForEachBlock([=, &tops, slot = Of<Squares>(k + 1)](int64_t b, int64_t start, int64_t length) {
    const Squares format(slot.ranges[b]);
    int32_t top = 0;
    ForEachIn(start, length, [=, &top](int64_t i) {
      const uint32_t code = format.Encode(v[i], hashes[i] * slot.noise_factor);
      const float direction = m[i] *= Directions::InverseRoot(format.Decode(code));
      slot.codes[i] = code, top = std::max(top, SizeOf(direction));
    });
    tops[b] = slot.ranges[b] == kSpoiled ? kHugeSize : top;
  });
  ForEach(block_count_, [&, ranges = Of<Directions>(k).ranges](int64_t b) {
    ranges[b] = Directions::Range(tops[b]);
  });
  EncodeAlone<Directions>(k, hashes, m);
}

void TileBlocks::ClearSpoiled(int k) const {
  const auto slot = Of<Squares>(k);
  uint16_t largest = 0;
  for (int64_t b = 0; b < block_count_; ++b) largest = std::max(largest, slot.ranges[b]);
  if (largest != kSpoiled) return;
  ForEachBlock([=](int64_t b, int64_t start, int64_t length) {
    if (slot.ranges[b] == kSpoiled) std::fill_n(slot.codes + start, length, 0);
  });
}

}  // namespace jk
