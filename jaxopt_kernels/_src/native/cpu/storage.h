// Reads a leaf into tiles and writes it back: each storage format, clipping and sparse rows.
#pragma once

#include <utility>

#include "blocks.h"

namespace jk {

// Adding these changes no bit. They stand in for an array that is not wanted, so that loops need
// neither a branch nor that array's memory.
template <typename T>
struct alignas(64) NegativeZeros {
  T values[kTileSize] = {};
  constexpr NegativeZeros() {
    for (T& value : values) value = -T(0);
  }
};

// The elements of a parameter or a slot, from `at` on.
template <typename Format>
struct Arrays {
  void *first, *second;
  int64_t at;

  Arrays(Format, const Storage& storage, int64_t at)
      : first(storage.first), second(storage.second), at(at) {}

  Format Get(int64_t i) const {
    Format x;
    x.first = static_cast<decltype(x.first)*>(first)[at + i];
    if constexpr (Format::kArrays > 1) x.second = static_cast<decltype(x.second)*>(second)[at + i];
    return x;
  }

  template <int kArrays = Format::kArrays>
  void Set(int64_t i, Format x) const {
    static_cast<decltype(x.first)*>(first)[at + i] = x.first;
    if constexpr (kArrays > 1) static_cast<decltype(x.second)*>(second)[at + i] = x.second;
  }
};

// What a pass over a leaf does.
struct Pass {
  bool measures;  // Then converted slots are not written back.
  bool reads_param;
  bool reads_grad;
  bool moves;
  bool may_be_edited;  // False once an earlier pass has found no edits.
};

// Converting is compiled once, in storage.cc, and not into every loop that walks.
template <typename T>
class TileWalk {
 public:
  TileWalk(int32_t max_isa, const Leaves<T>& step, size_t index, Pass pass, T ratio = 1);

  // Calls work(tile) for each tile of the chunk. Returns whether it found an edit to a parameter.
  template <typename Work>
  bool Over(const Chunk& chunk, const Work& work) {
    const int64_t begin = blocks_.StartOfBlock(chunk.begin);
    const int64_t end = blocks_.StartOfBlock(chunk.begin + chunk.size);
    if (leaf_.ids) {
      id_ = std::lower_bound(leaf_.ids, leaf_.ids + leaf_.id_count, begin / leaf_.row_size);
    }
    const bool six_bytes = IsSixBytes();
    for (at_ = begin; at_ < end; at_ += size_) {
      size_ = TileUpTo(end);
      if (six_bytes) {
        work(SixBytes());
      } else {
        ReadWithGradient();
        work(std::as_const(tile_));
        if (!is_plain_) Write();
      }
    }
    return edited_;
  }

  // The same for one row, whose gradient is given if the pass reads one.
  template <typename Work>
  bool OverRow(int64_t id, const T* grad, const Work& work) {
    for (int64_t done = 0; done < leaf_.row_size; done += size_) {
      at_ = id * leaf_.row_size + done, size_ = TileUpTo((id + 1) * leaf_.row_size);
      const T* part = pass_.reads_grad ? grad + done : kNothing.values;
      is_plain_ ? PointAt(part) : Read(part);
      work(std::as_const(tile_));
      if (!is_plain_) Write();
    }
    return edited_;
  }

  // The value that a slot by row has for one row.
  T LoadByRow(int k, int64_t id) const {
    T value = 0;
    leaf_.slots[k].template WithFormat<T, kSlot>(
        [&](auto format) { value = Arrays(format, leaf_.slots[k], id).Get(0).Load(); });
    return value;
  }

  void StoreByRow(int k, int64_t id, T value) const {
    leaf_.slots[k].template WithFormat<T, kSlot>([&](auto format) {
      const uint32_t index = leaf_.runs.IndexInWhole(id * leaf_.row_size);
      Arrays(format, leaf_.slots[k], id)
          .Set(0, format.Store(value, Hash(noise_key_, index) * NoiseFactor(1 + k)));
    });
  }

 private:
  static constexpr NegativeZeros<T> kNothing{};

  int64_t TileUpTo(int64_t end) const {
    return (end - at_ <= kTileSize ? end : blocks_.StartOfBlock(at_ + kTileSize)) - at_;
  }

  // Where nothing is converted, a tile is the arrays themselves.
  void PointAt(const T* grad) {
    T* param = static_cast<T*>(leaf_.param.first) + at_;
    for (int k = 0; k < leaf_.element_slots; ++k) {
      tile_.slots[k] = static_cast<T*>(leaf_.slots[k].first) + at_;
    }
    tile_.size = size_, tile_.g = grad, tile_.moved = param;
    if (pass_.reads_param) tile_.p = tile_.start = param;
    if (leaf_.Has(kDecays)) tile_.decayed = tile_.p;
  }

  bool RoundsGradient() const {
    return leaf_.Has(kIsClipped) && leaf_.Has(kRoundsClipped) && leaf_.grad.Is16Bit();
  }

  bool IsSixBytes() const;
  SixByteTile<T> SixBytes();
  void Read(const T* grad);
  void ReadWithGradient();
  void Write();

  void Convert(const T* grad);
  void ConvertBack();
  template <Role kRole>
  T* Load(const Storage& storage, T* buffer);
  template <typename Format, typename Value>
  void Store(Arrays<Format> arrays, uint32_t noise_factor, Value value) const;
  void FindHashes();
  const T* Spread();
  void AskAhead();

  const int32_t max_isa_;
  const Leaves<T>& step_;
  const Leaf<T>& leaf_;
  const Pass pass_;
  const bool is_plain_;
  Tile<T> tile_{};
  const uint32_t noise_key_;
  TileBlocks blocks_;
  int64_t at_ = 0, size_ = 0;
  const int32_t* id_ = nullptr;
  bool edited_ = false;
  alignas(64) T weights_[kTileSize], grad_[kTileSize], change_[kTileSize];
  alignas(64) T slots_[kMaxSlots][kTileSize];
  alignas(64) uint32_t hashes_[kTileSize];  // Set only where noise is used.
};

}  // namespace jk
