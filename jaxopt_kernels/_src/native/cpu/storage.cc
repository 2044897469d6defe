#include "storage.h"

#include <numeric>

namespace jk {

template <typename T>
TileWalk<T>::TileWalk(int32_t max_isa, const Leaves<T>& step, size_t index, Pass pass, T ratio)
    : max_isa_(max_isa),
      step_(step),
      leaf_(step.leaves[index]),
      pass_(pass),
      is_plain_(!leaf_.param.Is16Bit() && !(leaf_.has_other_slots && leaf_.element_slots) &&
                !leaf_.change && !RoundsGradient()) {
  const bool scales = leaf_.Has(kIsClipped) && pass.reads_grad && !RoundsGradient();
  tile_.clip_shrink = scales ? step.clip_shrink : 1;
  tile_.clip_factor = scales ? step.clip_factor : 1;
  tile_.lr = step.lr * step.LrScale(index) * ratio;
  tile_.weight_decay = leaf_.Has(kDecays) ? step.weight_decay : 0;
  tile_.p = tile_.decayed = tile_.start = kNothing.values;
  for (int k = 0; step.noise_key && k <= kMaxSlots; ++k) {
    noise_keys_[k] = FoldIn(*step.noise_key, leaf_.salts[k]);
  }
  std::fill_n(tile_.ahead, std::size(tile_.ahead), Ahead{reinterpret_cast<uintptr_t>(this), 0});
}

template <typename T>
void TileWalk<T>::Read(const T* grad) {
  RunVectorised(max_isa_, [&] { Convert(grad); });
}

template <typename T>
void TileWalk<T>::ReadWithGradient() {
  RunVectorised(max_isa_, [&] {
    const T* grad = kNothing.values;
    if (pass_.reads_grad) grad = leaf_.Has(kIsSparse) ? Spread() : Widened(leaf_.grad, grad_);
    is_plain_ ? PointAt(grad) : Convert(grad);
    AskAhead();
  });
}

template <typename T>
void TileWalk<T>::Write() {
  RunVectorised(max_isa_, [&] { ConvertBack(); });
}

template <typename T>
bool TileWalk<T>::IsSixBytes() const {
  const bool all_bf16 = leaf_.param.dtype == ffi::BF16 && leaf_.grad.dtype == ffi::BF16 &&
                        leaf_.slots[0].dtype == ffi::BF16;
  return all_bf16 && step_.noise_key && !leaf_.master && !RoundsGradient() &&
         (pass_.measures || (pass_.moves && !leaf_.change));
}

template <typename T>
SixByteTile<T> TileWalk<T>::SixBytes() {
  auto at = [this](const Floats& array) { return static_cast<BFloat16*>(array.data) + at_; };
  const bool clipped = leaf_.Has(kIsClipped);
  SixByteTile<T> tile{};
  tile.size = size_, tile.lr = tile_.lr, tile.weight_decay = step_.weight_decay;
  tile.clip_shrink = clipped ? step_.clip_shrink : 1,
  tile.clip_factor = clipped ? step_.clip_factor : 1;
  tile.p = at(leaf_.param), tile.g = at(leaf_.grad), tile.decays = leaf_.Has(kDecays);
  for (int k = 0; k < leaf_.element_slots; ++k) tile.slots[k] = at(leaf_.slots[k]);
  std::copy_n(noise_keys_, 1 + kMaxSlots, tile.keys);
  if (!pass_.measures) RunVectorised(max_isa_, [&] { FindIndices(); });
  tile.indices = indices_;
  return tile;
}

template <typename T>
void TileWalk<T>::Convert(const T* grad) {
  tile_.size = size_, tile_.g = grad;
  if (pass_.reads_param) tile_.p = leaf_.master ? Master() : Widened(leaf_.param, weights_);
  if (leaf_.Has(kDecays)) tile_.decayed = tile_.p;
  if (pass_.reads_grad && RoundsGradient()) {
    leaf_.grad.As16Bit([&](auto* x) {
      ForEach(size_, [grad, g = grad_, a = step_.clip_shrink, b = step_.clip_factor](int64_t i) {
        g[i] = Widen(Narrow<Pointee<decltype(x)>>(grad[i] * a * b));
      });
    });
    tile_.g = grad_;
  }
  for (int k = 0; k < leaf_.element_slots; ++k) {
    tile_.slots[k] = Widened(leaf_.slots[k], slots_[k]);
  }
  if (leaf_.change) {
    tile_.moved = leaf_.change + at_;
  } else if (!leaf_.param.Is16Bit() || leaf_.master) {
    tile_.start = tile_.p;
    tile_.moved = (leaf_.master ? leaf_.master : static_cast<T*>(leaf_.param.data)) + at_;
  } else {
    tile_.moved = change_;
  }
}

template <typename T>
void TileWalk<T>::ConvertBack() {
  const bool stores_slots = !pass_.measures && leaf_.has_other_slots;
  const bool stores_param = pass_.moves && !leaf_.change && leaf_.param.Is16Bit();
  if (step_.noise_key && (stores_slots || (stores_param && !leaf_.master))) FindIndices();
  for (int k = 0; stores_slots && k < leaf_.element_slots; ++k) {
    const T* x = slots_[k];
    Store(leaf_.slots[k], step_.noise_key, 1 + k, [x](auto*, int64_t i) { return x[i]; });
  }
  if (!stores_param) return;
  const T *p = tile_.p, *moved = tile_.moved;
  if (leaf_.master) {
    Store(leaf_.param, false, 0, [=](auto*, int64_t i) { return moved[i]; });
  } else if (step_.noise_key) {
    Store(leaf_.param, true, 0, [=](auto*, int64_t i) { return p[i] + moved[i]; });
  } else {  // The change is rounded first, as an update in the parameter's format would be.
    Store(leaf_.param, false, 0,
          [=](auto* x, int64_t i) { return p[i] + Widen(Narrow<Pointee<decltype(x)>>(moved[i])); });
  }
}

// Sets the array's tile to value(pointer of the stored type, i), rounded.
template <typename T>
template <typename Value>
void TileWalk<T>::Store(const Floats& array, bool stochastic, int key_index,
                        const Value value) const {
  if (stochastic && array.Is16Bit()) {
    array.As16Bit([&, key = noise_keys_[key_index]](auto* x) {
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

template <typename T>
void TileWalk<T>::FindIndices() {
  for (int64_t done = 0, count; done < size_; done += count) {
    count = size_ - done;
    if (leaf_.run_starts) count = std::min(count, RunSize() - (at_ + done) % RunSize());
    std::iota(indices_ + done, indices_ + done + count, IndexInWhole(at_ + done));
  }
}

template <typename T>
T* TileWalk<T>::Widened(const Floats& array, T* buffer) const {
  if (array.dtype == kDtype<T>) return static_cast<T*>(array.data) + at_;
  array.AsStored(
      [&](auto* x) { ForEach(size_, [=, x = x + at_](int64_t i) { buffer[i] = Widen(x[i]); }); });
  return buffer;
}

// A master holds where it still casts to the parameter; elsewhere the parameter was edited.
template <typename T>
const T* TileWalk<T>::Master() {
  const T* master = leaf_.master + at_;
  uint32_t edited = 0;
  if (pass_.checks_master) {
    leaf_.param.As16Bit([&, size = size_](auto* param) {
      using Stored = Pointee<decltype(param)>;
      const Stored* p = param + at_;
      for (int64_t i = 0; i < size; ++i) edited |= RoundedBits<Stored>(master[i]) ^ uint32_t(p[i]);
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
template <typename T>
const T* TileWalk<T>::Spread() {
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

template <typename T>
void TileWalk<T>::AskAhead() {
  Ahead* stream = tile_.ahead;
  auto ask = [&](const auto* x) { *stream++ = Ahead::Of(x + at_); };
  if (pass_.reads_param) leaf_.param.AsStored(ask);
  for (int k = 0; k < leaf_.element_slots; ++k) leaf_.slots[k].AsStored(ask);
  if (pass_.reads_param && leaf_.master) ask(leaf_.master);
  if (pass_.reads_grad && !leaf_.Has(kIsSparse)) leaf_.grad.AsStored(ask);
}

template class TileWalk<float>;
template class TileWalk<double>;

}  // namespace jk
