// Reads and writes a pack of a slot that is in 8-bit blocks. Neighbouring lanes hold a block's
// packs, and find its range together.
#pragma once

#include "../ffi/storage.h"
#include "../math/codes.h"
#include "lanes.h"
#include "packs.h"

namespace jk::cuda {

// Where a pack starts in its leaf.
struct Place {
  int64_t at, padded;
  int block_length = kBlockSize;  // 0 if the pack is padding.
};

// A leaf is walked as if each of its lines were padded to whole blocks. Then a block's lanes are in
// one warp.
class Lines {
 public:
  Lines() = default;
  explicit Lines(int64_t line)
      : line_(line % kBlockSize ? line : 0), padded_((line / kBlockSize + 1) * kBlockSize) {}

  JK_PORTABLE bool AreWhole() const { return !line_; }
  bool HoldPacks(int width) const { return line_ % width == 0; }
  JK_PORTABLE int64_t Padded(int64_t size) const { return line_ ? size / line_ * padded_ : size; }

  JK_DEVICE Place Locate(int64_t padded) const {
    if (!line_) return {padded, padded};
    const int64_t line = padded / padded_, column = padded - line * padded_;
    const int64_t length = std::min(line_ - column + column % kBlockSize, int64_t{kBlockSize});
    return {line * line_ + column, padded, column < line_ ? int(length) : 0};
  }

 private:
  int64_t line_ = 0, padded_ = 0;
};

template <int V>
class FetchedCodes {
 public:
  JK_DEVICE void Fetch(const Storage& slot, Place place) {
    codes_.template Fetch<uint8_t>(slot.first, place.at);
    range_ = static_cast<const uint16_t*>(slot.second)[uint64_t(place.padded) / kBlockSize];
  }

  // Directions need the next slot's values.
  JK_DEVICE Pack<float, V> Load(Storage::Kind kind, const Pack<float, V>& next) const {
    auto as_signed = [&](int e) { return codes_.template Get<int8_t>(e); };
    if (kind == Storage::kSigned) {
      return PackOf<V>([&](int e) { return Signed(range_).Decode(as_signed(e)); });
    }
    if (kind == Storage::kDirections) {
      return PackOf<V>([&](int e) { return Directions(range_).Decode(as_signed(e), next[e]); });
    }
    return PackOf<V>(
        [&](int e) { return Squares(range_).Decode(codes_.template Get<uint8_t>(e)); });
  }

 private:
  Fetched<V> codes_;
  uint32_t range_ = 0;
};

template <int V>
class Encoder {
 public:
  // `key` is that of the pack's first element.
  JK_DEVICE Encoder(const Storage& slot, Place place, uint32_t key)
      : slot_(slot),
        place_(place),
        key_(key),
        lanes_{int(uint32_t(place.padded) % kBlockSize / V), place.block_length / V} {}

  // Squares leave their stored values in `squares`, where the directions before them look.
  JK_DEVICE void Store(Storage::Kind kind, Pack<float, V> x, Pack<float, V>& squares) const {
    if (kind == Storage::kSigned) return StoreSigned(x);
    if (kind == Storage::kDirections) return StoreDirections(x, squares);
    auto bits = [&](int e) { return BitCast<uint32_t>(x[e]); };
    const uint32_t least = OverBlock(bits, [](uint32_t a, uint32_t b) { return std::min(a, b); });
    const uint32_t range = Squares::Range(Largest(bits), least);
    const Pack<uint8_t, V> codes = Write<Squares>(range, x);
    squares = PackOf<V>([&](int e) { return Squares(range).Decode(codes[e]); });
  }

 private:
  JK_DEVICE void StoreSigned(const Pack<float, V>& x) const {
    const int32_t top = Largest([&](int e) { return SizeOf(x[e]); });
    const int repeats = lanes_.own == lanes_.count - 1 ? kBlockSize - place_.block_length : 0;
    auto eighths = [&](int e) {
      return Signed::Eighths(x[e], top) * (e < V - 1 ? 1 : 1 + repeats);
    };
    Write<Signed>(Signed::Range(top, OverBlock(eighths, std::plus<int32_t>())), x);
  }

  JK_DEVICE void StoreDirections(Pack<float, V> x, const Pack<float, V>& squares) const {
    ForEachIndex<V>([&](int e) { x[e] *= Directions::InverseRoot(squares[e]); });
    const int32_t top = Largest([&](int e) { return SizeOf(x[e]); });
    Write<Directions>(Directions::Range(std::isnan(squares[0]) ? kHugeSize : top), x);
  }

  template <typename Format>
  JK_DEVICE Pack<uint8_t, V> Write(uint32_t range, const Pack<float, V>& x) const {
    const uint32_t kept = range == kSpoiled ? 0 : 0xFF;
    const auto codes = PackOf<V>([&](int e) {
      return uint8_t(Format(range).Encode(x[e], Hash(key_, e) * slot_.noise_factor) & kept);
    });
    StorePack(slot_.first, place_.at, codes);
    uint16_t* ranges = static_cast<uint16_t*>(slot_.second);
    if (!lanes_.own) ranges[uint64_t(place_.padded) / kBlockSize] = range;
    return codes;
  }

  template <typename Value, typename Combine>
  JK_DEVICE auto OverBlock(const Value& value, const Combine& combine) const {
    auto own = value(0);
    ForEachIndex<V - 1>([&](int e) { own = combine(own, value(1 + e)); });
    return lanes_.From(0, lanes_.ToFirst(own, combine));
  }

  template <typename Value>
  JK_DEVICE auto Largest(const Value& value) const {
    return OverBlock(value, [](auto a, auto b) { return std::max(a, b); });
  }

  const Storage& slot_;
  const Place place_;
  const uint32_t key_;
  const Lanes lanes_;
};

}  // namespace jk::cuda
