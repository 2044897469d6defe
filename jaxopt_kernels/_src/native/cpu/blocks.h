// Reads and writes a tile of the slots that are in 8-bit blocks.
#pragma once

#include "../math/codes.h"
#include "tile.h"

namespace jk {

// Blocks follow each other along the lines of a leaf, and a line's last one may be short. Each
// block's range is spread over its elements, so that the loops over those need not know of blocks.
class TileBlocks {
 public:
  using Slots = float[kMaxSlots][kTileSize];

  TileBlocks(int32_t max_isa, const Storage* slots, int slot_count, int64_t line)
      : max_isa_(max_isa), slots_(slots), slot_count_(slot_count), line_(line) {}

  // A tile must start and end where a block does.
  int64_t StartOfBlock(int64_t at) const { return line_ ? at - at % line_ % kBlockSize : at; }

  void Decode(int64_t at, int64_t size, Slots& values);
  // For the tile that was last decoded. It spoils the values.
  void Encode(const uint32_t* hashes, Slots& values);

 private:
  static constexpr int kMostBlocks = kTileSize / kShortestLine;

  void Locate(int64_t at, int64_t size);
  void DecodeSlot(int k, Slots& values);
  void EncodeSlot(int k, const uint32_t* hashes, Slots& values);
  template <typename Visit>
  void ForEachBlock(const float* values, const Visit& visit) const;
  template <typename Format>
  void Spread(const Storage& slot);
  template <typename Format>
  void Write(const Storage& slot, const uint32_t* hashes, const float* values);

  uint16_t* Ranges(const Storage& slot) const {
    return static_cast<uint16_t*>(slot.second) + first_block_;
  }
  template <typename Format>
  auto* Codes(const Storage& slot) const {
    return static_cast<typename Format::Code*>(slot.first) + at_;
  }

  const int32_t max_isa_;
  const Storage* const slots_;
  const int slot_count_;
  const int64_t line_;
  int64_t at_ = 0, size_ = 0, first_block_ = 0, block_count_ = 0;
  int32_t starts_[kMostBlocks + 1];
  alignas(64) uint32_t formats_[kTileSize + kBlockSize];  // Each element's, as its bits.
};

}  // namespace jk
