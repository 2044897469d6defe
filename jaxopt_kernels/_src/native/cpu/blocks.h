// Reads and writes a tile of the slots that are in 8-bit blocks.
#pragma once

#include "../math/codes.h"
#include "tile.h"

namespace jk {

// Blocks follow each other along the lines of a leaf, and a line's last one may be short.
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

  // A slot's arrays, from the tile on.
  template <typename Format>
  struct Slot {
    typename Format::Code* codes;
    uint16_t* ranges;
    uint32_t noise_factor;
  };

  template <typename Format>
  Slot<Format> Of(int k) const {
    return {static_cast<typename Format::Code*>(slots_[k].first) + at_,
            static_cast<uint16_t*>(slots_[k].second) + first_block_, slots_[k].noise_factor};
  }

  void Locate(int64_t at, int64_t size);
  template <typename Visit>
  void ForEachBlock(Visit visit) const;

  // A pair is a slot of directions and the squares that follow it.
  template <typename Format>
  void DecodeAlone(int k, float* x) const;
  void DecodePair(int k, float* m, float* v) const;
  void FindSquaresRanges(int k, const float* x) const;
  void FindSignedRanges(int k, const float* x) const;
  template <typename Format>
  void EncodeAlone(int k, const uint32_t* hashes, const float* x) const;
  void EncodePair(int k, const uint32_t* hashes, float* m, const float* v) const;
  void ClearSpoiled(int k) const;

  const int32_t max_isa_;
  const Storage* const slots_;
  const int slot_count_;
  const int64_t line_;
  int64_t at_ = 0, first_block_ = 0, block_count_ = 0;
  int32_t starts_[kMostBlocks + 1];  // Only if some are short.
};

}  // namespace jk
