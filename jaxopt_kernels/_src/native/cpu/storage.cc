#include "storage.h"

namespace jk {
namespace {

// A tile works on a master where it lies, as it does on a plain array of T.
template <typename Format>
constexpr bool kIsMaster = false;
template <typename Stored>
constexpr bool kIsMaster<Master<Stored>> = true;

}  // namespace

template <typename T>
TileWalk<T>::TileWalk(int32_t max_isa, const Leaves<T>& step, size_t index, Pass pass, T ratio)
    : max_isa_(max_isa),
      step_(step),
      leaf_(step.leaves[index]),
      pass_(pass),
      is_plain_(leaf_.param.template IsJust<T>() &&
                (leaf_.has_exact_slots || !leaf_.element_slots) && !leaf_.change &&
                !RoundsGradient()),
      noise_key_(step.noise_key ? FoldIn(*step.noise_key, leaf_.salt) : 0),
      blocks_(max_isa, leaf_.slots, leaf_.element_slots, leaf_.line) {
  const bool scales = leaf_.Has(kIsClipped) && pass.reads_grad && !RoundsGradient();
  static_cast<TileNumbers<T>&>(tile_) = NumbersOf(step, index, ratio, scales);
  tile_.p = tile_.decayed = tile_.start = kNothing.values;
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
    if (pass_.reads_grad)
      grad = leaf_.Has(kIsSparse) ? Spread() : Load<kGradient>(Storage(leaf_.grad), grad_);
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
  auto fits = [](const Storage& x) {
    return x.kind == Storage::kStochastic && x.dtype == ffi::BF16;
  };
  return fits(leaf_.param) && fits(leaf_.slots[0]) && leaf_.grad.dtype == ffi::BF16 &&
         !RoundsGradient() && (pass_.measures || (pass_.moves && !leaf_.change));
}

template <typename T>
SixByteTile<T> TileWalk<T>::SixBytes() {
  auto at = [this](void* array) { return static_cast<BFloat16*>(array) + at_; };
  SixByteTile<T> tile{};
  static_cast<TileNumbers<T>&>(tile) = tile_, tile.size = size_;
  tile.p = at(leaf_.param.first), tile.g = at(leaf_.grad.data), tile.decays = leaf_.Has(kDecays);
  for (int k = 0; k < leaf_.element_slots; ++k) tile.slots[k] = at(leaf_.slots[k].first);
  if (!pass_.measures) RunVectorised(max_isa_, [&] { FindHashes(); });
  tile.hashes = hashes_;
  return tile;
}

template <typename T>
void TileWalk<T>::Convert(const T* grad) {
  tile_.size = size_, tile_.g = grad;
  if (pass_.reads_param) tile_.p = Load<kParam>(leaf_.param, weights_);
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
    tile_.slots[k] = leaf_.line ? slots_[k] : Load<kSlot>(leaf_.slots[k], slots_[k]);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (leaf_.line) blocks_.Decode(at_, size_, slots_);
  }
  tile_.moved = leaf_.change ? static_cast<T*>(leaf_.change) + at_ : change_;
  const bool has_master = leaf_.param.kind == Storage::kMaster;
  if (!leaf_.change && (has_master || leaf_.param.template IsJust<T>())) {
    tile_.start = tile_.p;
    tile_.moved = static_cast<T*>(has_master ? leaf_.param.second : leaf_.param.first) + at_;
  }
}

template <typename T>
void TileWalk<T>::ConvertBack() {
  const Storage& param = leaf_.param;
  const bool stores_slots = !pass_.measures && !leaf_.has_exact_slots;
  const bool stores_param = pass_.moves && !leaf_.change && !param.IsJust<T>();
  if ((stores_slots && leaf_.slots[0].NeedsNoise()) || (stores_param && param.NeedsNoise())) {
    FindHashes();
  }
  if constexpr (std::is_same_v<T, float>) {
    if (stores_slots && leaf_.line) blocks_.Encode(hashes_, slots_);
  }
  for (int k = 0; stores_slots && !leaf_.line && k < leaf_.element_slots; ++k) {
    leaf_.slots[k].template WithFormat<T, kSlot>([&](auto format) {
      Store(Arrays(format, leaf_.slots[k], at_), leaf_.slots[k].noise_factor,
            [x = slots_[k]](int64_t i) { return x[i]; });
    });
  }
  if (!stores_param) return;
  param.WithFormat<T, kParam>([&, p = tile_.p, moved = tile_.moved](auto format) {
    using Format = decltype(format);
    const Arrays arrays(format, param, at_);
    if constexpr (kIsMaster<Format>) {
      ForEach(size_, [=](int64_t i) { arrays.template Set<1>(i, Format::Store(moved[i])); });
    } else {
      Store(arrays, param.noise_factor, [=](int64_t i) { return Format::Moved(p[i], moved[i]); });
    }
  });
}

// The tile's values: where they lie if an array has them as T, and otherwise in the buffer.
template <typename T>
template <Role kRole>
T* TileWalk<T>::Load(const Storage& storage, T* buffer) {
  if (storage.IsJust<T>()) return static_cast<T*>(storage.first) + at_;
  T* values = buffer;
  storage.WithFormat<T, kRole>([&, size = size_](auto format) {
    const Arrays arrays(format, storage, at_);
    if constexpr (kIsMaster<decltype(format)>) {
      uint32_t edits = 0;
      if (pass_.may_be_edited) {
        for (int64_t i = 0; i < size; ++i) edits |= arrays.Get(i).Edits();
      }
      if (!edits) return void(values = static_cast<T*>(storage.second) + at_);
      edited_ = true;
    }
    ForEach(size, [=](int64_t i) { buffer[i] = arrays.Get(i).Load(); });
  });
  return values;
}

// Sets each of the tile's elements to value(i). A format that has no use for noise makes none.
template <typename T>
template <typename Format, typename Value>
void TileWalk<T>::Store(const Arrays<Format> arrays, uint32_t noise_factor,
                        const Value value) const {
  ForEach(size_, [=, hashes = hashes_](int64_t i) {
    arrays.Set(i, Format::Store(value(i), hashes[i] * noise_factor));
  });
}

template <typename T>
void TileWalk<T>::FindHashes() {
  const Runs runs = leaf_.runs;
  for (int64_t done = 0, count; done < size_; done += count) {
    count = size_ - done;
    if (runs.starts) count = std::min(count, runs.size - (at_ + done) % runs.size);
    uint32_t *hashes = hashes_ + done, key = KeyFrom(noise_key_, runs.IndexInWhole(at_ + done));
    for (int64_t i = 0; i < count; ++i, key = KeyFrom(key, 1)) hashes[i] = Hash(key, 0);
  }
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
  auto ask = [&](const void* array, int64_t bytes) {
    *stream++ =
        Ahead::Of(array, bytes, at_ + (bytes == sizeof(T) && is_plain_ ? kNearAhead : kTileSize));
  };
  const Storage& param = leaf_.param;
  if (pass_.reads_param) ask(param.first, param.first_bytes);
  for (int k = 0; k < leaf_.element_slots; ++k)
    ask(leaf_.slots[k].first, leaf_.slots[k].first_bytes);
  if (pass_.reads_param && param.second) ask(param.second, param.second_bytes);
  if (pass_.reads_grad && !leaf_.Has(kIsSparse)) ask(leaf_.grad.data, leaf_.grad.ElementBytes());
}

template class TileWalk<float>;
template class TileWalk<double>;

}  // namespace jk
