// Reads a leaf into tiles and writes it back: masters, 16-bit formats, rounding and sparse rows.
#pragma once

#include <numeric>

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

template <typename T>
class TileWalk {
 public:
  TileWalk(const Step<T>& step, const Leaf<T>& leaf, Pass pass, T ratio)
      : step_(step), leaf_(leaf), pass_(pass), lr_(step.lr * leaf.lr_scale * ratio) {}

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
        const Tile<T> tile = Read();
        work(tile);
        Write(tile);
      }
    }
    return edited_;
  }

 private:
  static constexpr NegativeZeros<T> kNothing{};

  bool IsSixBytes() const {
    const bool all_bf16 = leaf_.param.dtype == ffi::BF16 && leaf_.grad.dtype == ffi::BF16 &&
                          leaf_.slots[0].dtype == ffi::BF16;
    const bool rounds_grad = leaf_.Has(kIsClipped) && leaf_.Has(kRoundsClipped);
    return all_bf16 && step_.stochastic && !leaf_.master && !rounds_grad &&
           (pass_.measures || (pass_.moves && !leaf_.change));
  }

  SixByteTile<T> SixBytes() {
    auto at = [this](const Floats& array) { return static_cast<BFloat16*>(array.data) + at_; };
    const bool clipped = leaf_.Has(kIsClipped);
    SixByteTile<T> tile{};
    tile.size = size_, tile.lr = lr_, tile.weight_decay = step_.weight_decay;
    tile.clip_shrink = clipped ? step_.clip_shrink : 1,
    tile.clip_factor = clipped ? step_.clip_factor : 1;
    tile.p = at(leaf_.param), tile.g = at(leaf_.grad), tile.decays = leaf_.Has(kDecays);
    for (int k = 0; k < step_.slot_count; ++k) tile.slots[k] = at(leaf_.slots[k]);
    std::copy_n(leaf_.noise_keys, 1 + kMaxSlots, tile.keys);
    if (!pass_.measures) FindIndices();
    tile.indices = indices_;
    return tile;
  }

  Tile<T> Read() {
    Tile<T> tile{};
    tile.size = size_, tile.lr = lr_, tile.clip_shrink = tile.clip_factor = 1;
    tile.p = tile.g = tile.decayed = tile.start = kNothing.values;
    if (pass_.reads_param) tile.p = leaf_.master ? Master() : Widened(leaf_.param, weights_);
    if (leaf_.Has(kDecays)) tile.weight_decay = step_.weight_decay, tile.decayed = tile.p;
    if (pass_.reads_grad) ReadGradient(tile);
    for (int k = 0; k < step_.slot_count; ++k) tile.slots[k] = Widened(leaf_.slots[k], slots_[k]);
    AskAhead(tile);
    if (leaf_.change) {
      tile.moved = leaf_.change + at_;
    } else if (!leaf_.param.Is16Bit() || leaf_.master) {
      tile.start = tile.p;
      tile.moved = (leaf_.master ? leaf_.master : static_cast<T*>(leaf_.param.data)) + at_;
    } else {
      tile.moved = change_;
    }
    return tile;
  }

  void ReadGradient(Tile<T>& tile) {
    tile.g = leaf_.Has(kIsSparse) ? Spread() : Widened(leaf_.grad, grad_);
    if (!leaf_.Has(kIsClipped)) return;
    if (leaf_.Has(kRoundsClipped) && leaf_.grad.Is16Bit()) {
      leaf_.grad.As16Bit([&](auto* x) {
        ForEach(size_, [g = grad_, a = step_.clip_shrink, b = step_.clip_factor](int64_t i) {
          g[i] = Widen(Narrow<Pointee<decltype(x)>>(g[i] * a * b));
        });
      });
    } else {
      tile.clip_shrink = step_.clip_shrink, tile.clip_factor = step_.clip_factor;
    }
  }

  void Write(const Tile<T>& tile) {
    const bool stores_slots = !pass_.measures && leaf_.has_other_slots;
    const bool stores_param = pass_.moves && !leaf_.change && leaf_.param.Is16Bit();
    if (step_.stochastic && (stores_slots || (stores_param && !leaf_.master))) FindIndices();
    for (int k = 0; stores_slots && k < step_.slot_count; ++k) {
      const T* x = slots_[k];
      Store(leaf_.slots[k], step_.stochastic, 1 + k, [x](auto*, int64_t i) { return x[i]; });
    }
    if (!stores_param) return;
    const T *p = tile.p, *moved = tile.moved;
    if (leaf_.master) {
      Store(leaf_.param, false, 0, [=](auto*, int64_t i) { return moved[i]; });
    } else if (step_.stochastic) {
      Store(leaf_.param, true, 0, [=](auto*, int64_t i) { return p[i] + moved[i]; });
    } else {  // The change is rounded first, as an update in the parameter's format would be.
      Store(leaf_.param, false, 0, [=](auto* x, int64_t i) {
        return p[i] + Widen(Narrow<Pointee<decltype(x)>>(moved[i]));
      });
    }
  }

  // Sets the array's tile to value(pointer of the stored type, i), rounded.
  template <typename Value>
  void Store(const Floats& array, bool stochastic, int key_index, const Value value) const {
    if (stochastic && array.Is16Bit()) {
      array.As16Bit([&, key = leaf_.noise_keys[key_index]](auto* x) {
        using Stored = Pointee<decltype(x)>;
        ForEach(size_, [=, x = x + at_, index = indices_](int64_t i) {
          x[i] = Stored(StochasticBits<Stored>(value(x, i), Noise(key, index[i])));
        });
      });
    } else {
      array.AsStored([&](auto* x) {
        using Stored = Pointee<decltype(x)>;
        ForEach(size_, [=, x = x + at_](int64_t i) { x[i] = Narrow<Stored>(value(x, i)); });
      });
    }
  }

  // Each element's index in the whole leaf, modulo 2³².
  void FindIndices() {
    const int64_t run = leaf_.run_starts ? leaf_.size() / leaf_.run_count : leaf_.size();
    for (int64_t done = 0, count; done < size_; done += count) {
      uint32_t first = at_ + done;
      count = size_ - done;
      if (leaf_.run_starts) {
        const int64_t in_run = (at_ + done) % run;
        first = leaf_.run_starts[(at_ + done) / run] + in_run;
        count = std::min(count, run - in_run);
      }
      std::iota(indices_ + done, indices_ + done + count, first);
    }
  }

  T* Widened(const Floats& array, T* buffer) const {
    if (array.dtype == kDtype<T>) return static_cast<T*>(array.data) + at_;
    array.AsStored(
        [&](auto* x) { ForEach(size_, [=, x = x + at_](int64_t i) { buffer[i] = Widen(x[i]); }); });
    return buffer;
  }

  // A master holds where it still casts to the parameter; elsewhere the parameter was edited.
  const T* Master() {
    const T* master = leaf_.master + at_;
    uint32_t edited = 0;
    if (pass_.checks_master) {
      leaf_.param.As16Bit([&, size = size_](auto* param) {
        using Stored = Pointee<decltype(param)>;
        const Stored* p = param + at_;
        for (int64_t i = 0; i < size; ++i)
          edited |= RoundedBits<Stored>(master[i]) ^ uint32_t(p[i]);
        if (!edited) return;
        ForEach(size, [=, weights = weights_](int64_t i) {
          const T kept = master[i], given = Widen(p[i]);
          weights[i] = Narrow<Stored>(kept) == p[i] ? kept : given;
        });
      });
    }
    edited_ |= edited != 0;
    return edited ? weights_ : master;
  }

  // A tile of the dense gradient. Leaves id_ at the first row that reaches beyond it.
  const T* Spread() {
    const int64_t row_size = leaf_.row_size, end = at_ + size_;
    std::fill_n(grad_, size_, 0);
    for (; id_ && id_ < leaf_.ids + leaf_.id_count && *id_ * row_size < end; ++id_) {
      const int64_t row = *id_ * row_size, from = std::max(row, at_);
      const T* values = static_cast<const T*>(leaf_.grad.data) + (id_ - leaf_.ids) * row_size;
      const int64_t count = std::min(row + row_size, end) - from;
      if (count > 0) std::copy_n(values + (from - row), count, grad_ + (from - at_));
      if (row + row_size > end) break;
    }
    return grad_;
  }

  void AskAhead(Tile<T>& tile) const {
    Ahead* stream = tile.ahead;
    auto ask = [&](const auto* x) { *stream++ = Ahead::Of(x + at_); };
    if (pass_.reads_param) leaf_.param.AsStored(ask);
    for (int k = 0; k < step_.slot_count; ++k) leaf_.slots[k].AsStored(ask);
    if (pass_.reads_param && leaf_.master) ask(leaf_.master);
    if (pass_.reads_grad && !leaf_.Has(kIsSparse)) leaf_.grad.AsStored(ask);
    std::fill(stream, std::end(tile.ahead), Ahead{reinterpret_cast<uintptr_t>(this), 0});
  }

  const Step<T>& step_;
  const Leaf<T>& leaf_;
  const Pass pass_;
  const T lr_;
  int64_t at_ = 0, size_ = 0;
  const int32_t* id_ = nullptr;
  bool edited_ = false;
  alignas(64) T weights_[kTileSize], grad_[kTileSize], change_[kTileSize];
  alignas(64) T slots_[kMaxSlots][kTileSize];
  alignas(64) uint32_t indices_[kTileSize];
};

}  // namespace jk
