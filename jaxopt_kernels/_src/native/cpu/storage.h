// Reads a leaf into tiles and writes it back: masters, 16-bit formats, rounding and sparse rows.
#pragma once

#include <utility>

#include "tile.h"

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

// What a pass over a leaf does.
struct Pass {
  bool measures;  // Then converted slots are not written back.
  bool reads_param;
  bool reads_grad;
  bool moves;
  bool checks_master;
};

// Converting is compiled once, in storage.cc, and not into every loop that walks.
template <typename T>
class TileWalk {
 public:
  TileWalk(int32_t max_isa, const Leaves<T>& step, size_t index, Pass pass, T ratio = 1);

  // Calls work(tile) for each tile of the chunk. Returns whether any master was out of date.
  template <typename Work>
  bool Over(const Chunk& chunk, const Work& work) {
    if (leaf_.ids) {
      id_ = std::lower_bound(leaf_.ids, leaf_.ids + leaf_.id_count, chunk.begin / leaf_.row_size);
    }
    const int64_t end = chunk.begin + chunk.size;
    const bool six_bytes = IsSixBytes();
    for (at_ = chunk.begin; at_ < end; at_ += kTileSize) {
      size_ = std::min(kTileSize, end - at_);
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
    for (int64_t done = 0; done < leaf_.row_size; done += kTileSize) {
      at_ = id * leaf_.row_size + done, size_ = std::min(kTileSize, leaf_.row_size - done);
      const T* part = pass_.reads_grad ? grad + done : kNothing.values;
      is_plain_ ? PointAt(part) : Read(part);
      work(std::as_const(tile_));
      if (!is_plain_) Write();
    }
    return edited_;
  }

  // Sets the value that a slot by row has for this row.
  void StoreByRow(int slot, int64_t id, T value) const {
    leaf_.slots[slot].AsStored([&](auto* x) {
      using Stored = Pointee<decltype(x)>;
      x[id] = Narrow<Stored>(value);
      if constexpr (sizeof(Stored) == 2) {
        const uint32_t noise = Noise(noise_keys_[1 + slot], IndexInWhole(id * leaf_.row_size));
        if (step_.noise_key) x[id] = Stored(StochasticBits<Stored>(value, noise));
      }
    });
  }

 private:
  static constexpr NegativeZeros<T> kNothing{};

  // Where nothing is converted, a tile is the arrays themselves.
  void PointAt(const T* grad) {
    T* param = static_cast<T*>(leaf_.param.data) + at_;
    for (int k = 0; k < leaf_.element_slots; ++k) {
      tile_.slots[k] = static_cast<T*>(leaf_.slots[k].data) + at_;
    }
    tile_.size = size_, tile_.g = grad, tile_.moved = param;
    if (pass_.reads_param) tile_.p = tile_.start = param;
    if (leaf_.Has(kDecays)) tile_.decayed = tile_.p;
  }

  // An element's index in the whole leaf, modulo 2³².
  uint32_t IndexInWhole(int64_t i) const {
    return leaf_.run_starts ? leaf_.run_starts[i / RunSize()] + i % RunSize() : i;
  }
  int64_t RunSize() const { return leaf_.size() / leaf_.run_count; }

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
  template <typename Value>
  void Store(const Floats& array, bool stochastic, int key_index, Value value) const;
  void FindIndices();
  T* Widened(const Floats& array, T* buffer) const;
  const T* Master();
  const T* Spread();
  void AskAhead();

  const int32_t max_isa_;
  const Leaves<T>& step_;
  const Leaf<T>& leaf_;
  const Pass pass_;
  const bool is_plain_;
  Tile<T> tile_{};
  uint32_t noise_keys_[1 + kMaxSlots] = {};  // The parameter's, then each slot's.
  int64_t at_ = 0, size_ = 0;
  const int32_t* id_ = nullptr;
  bool edited_ = false;
  alignas(64) T weights_[kTileSize], grad_[kTileSize], change_[kTileSize];
  alignas(64) T slots_[kMaxSlots][kTileSize];
  alignas(64) uint32_t indices_[kTileSize];
};

}  // namespace jk
