#include "blocks.h"

namespace jk {

void TileBlocks::Decode(int64_t at, int64_t size, Slots& values) {
  RunVectorised(max_isa_, [&] {
    Locate(at, size);
    for (int k = slot_count_; k-- > 0;) DecodeSlot(k, values);
  });
}

void TileBlocks::Encode(const uint32_t* hashes, Slots& values) {
  RunVectorised(max_isa_, [&] {
    for (int k = slot_count_; k-- > 0;) EncodeSlot(k, hashes, values);
  });
}

void TileBlocks::Locate(int64_t at, int64_t size) {
  at_ = at, size_ = size;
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

// Calls visit(block's index, its kBlockSize values). A short one repeats its last.
template <typename Visit>
void TileBlocks::ForEachBlock(const float* values, const Visit& visit) const {
  for (int64_t b = 0; b < block_count_; ++b) {
    const float* block = values + b * kBlockSize;
    float filled[kBlockSize];
    if (line_ % kBlockSize) {
      const int64_t length = starts_[b + 1] - starts_[b];
      block = values + starts_[b];
      if (length < kBlockSize) {
        std::fill_n(filled, kBlockSize, block[length - 1]);
        std::copy_n(block, length, filled);
        block = filled;
      }
    }
    visit(b, block);
  }
}

// What is written past a short block, the next one overwrites.
template <typename Format>
void TileBlocks::Spread(const Storage& slot) {
  uint32_t formats[kMostBlocks];
  ForEach(block_count_, [&formats, ranges = Ranges(slot)](int64_t b) {
    formats[b] = BitCast<uint32_t>(Format::Of(ranges[b]));
  });
  const bool is_even = line_ % kBlockSize == 0;
  for (int64_t b = 0, count = block_count_; b < count; ++b) {
    std::fill_n(formats_ + (is_even ? b * kBlockSize : starts_[b]), kBlockSize, formats[b]);
  }
}

void TileBlocks::DecodeSlot(int k, Slots& values) {
  const Storage& slot = slots_[k];
  auto read = [&, x = values[k], formats = formats_](auto format, const auto*... squares) {
    using Format = decltype(format);
    Spread<Format>(slot);
    ForEach(size_, [=, codes = Codes<Format>(slot)](int64_t i) {
      x[i] = BitCast<Format>(formats[i]).Decode(codes[i], squares[i]...);
    });
  };
  if (slot.kind == Storage::kSquares) return read(Squares());
  slot.kind == Storage::kSigned ? read(Signed()) : read(Directions(), values[k + 1]);
}

void TileBlocks::EncodeSlot(int k, const uint32_t* hashes, Slots& values) {
  const Storage& slot = slots_[k];
  uint16_t* ranges = Ranges(slot);
  float* x = values[k];
  int32_t tops[kMostBlocks], others[kMostBlocks];
  auto fold = [](const float* block, int32_t found, const auto& with) {
#pragma GCC unroll 1  // Unrolled, it would no longer be a loop to vectorise.
    for (int i = 0; i < kBlockSize; ++i) found = with(found, SizeOf(block[i]));
    return found;
  };
  auto max = [](int32_t a, int32_t b) { return std::max(a, b); };
  auto min = [](int32_t a, int32_t b) { return std::min(a, b); };

  if (slot.kind == Storage::kSquares) {
    ForEachBlock(x, [&](int64_t b, const float* block) {
      tops[b] = fold(block, 0, max), others[b] = fold(block, INT32_MAX, min);
    });
    ForEach(block_count_, [&](int64_t b) { ranges[b] = Squares::Range(tops[b], others[b]); });
    Write<Squares>(slot, hashes, x);
  } else if (slot.kind == Storage::kSigned) {
    ForEachBlock(x, [&](int64_t b, const float* block) {
      const int32_t top = tops[b] = fold(block, 0, max);
      others[b] = fold(block, 0, [top](int32_t a, int32_t b) { return a + Signed::Eighths(b, top); });
    });
    ForEach(block_count_, [&](int64_t b) { ranges[b] = Signed::Range(tops[b], others[b]); });
    Write<Signed>(slot, hashes, x);
  } else {  // The next slot has just been written, and its formats are still spread.
    ForEach(size_, [x, formats = formats_, codes = Codes<Squares>(slots_[k + 1])](int64_t i) {
      x[i] *= Directions::InverseRoot(BitCast<Squares>(formats[i]).Decode(codes[i]));
    });
    ForEachBlock(x, [&](int64_t b, const float* block) { tops[b] = fold(block, 0, max); });
    ForEach(block_count_, [&](int64_t b) { ranges[b] = Directions::Range(tops[b]); });
    Write<Directions>(slot, hashes, x);
  }
}

template <typename Format>
void TileBlocks::Write(const Storage& slot, const uint32_t* hashes, const float* values) {
  auto* codes = Codes<Format>(slot);
  const uint16_t* ranges = Ranges(slot);
  Spread<Format>(slot);
  ForEach(size_, [=, formats = formats_, factor = slot.noise_factor](int64_t i) {
    codes[i] = BitCast<Format>(formats[i]).Encode(values[i], hashes[i] * factor);
  });
  uint16_t largest = 0;
  for (int64_t b = 0, count = block_count_; b < count; ++b) largest = std::max(largest, ranges[b]);
  if (largest != kSpoiled) return;
  const uint32_t spoiled = BitCast<uint32_t>(Format::Of(kSpoiled));
  for (int64_t i = 0; i < size_; ++i) codes[i] = formats_[i] == spoiled ? 0 : codes[i];
}

}  // namespace jk
