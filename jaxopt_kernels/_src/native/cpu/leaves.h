// What the optimizers' kernels share: all leaves of one call, read and written in small tiles.
//
// Options: whether to move the parameters, the number of slots, then each leaf's LeafFlags.
// Operands: weight decay and then the kernel's numbers, in one vector; skip; then for each leaf its
// parameter, [master], slots, [ascending row ids], gradient.
// Results: one logged number for each leaf; then for each leaf [parameter, [master]], slots.
#pragma once

#include <vector>

#include "handler.h"

namespace jk {

// The same as in core/kernels.py. kSelected is for the kernel to interpret.
enum LeafFlags : int64_t { kHasMaster = 1, kIsSparse = 2, kDecays = 4, kSelected = 8 };

inline constexpr int kMaxSlots = 3;
// Small enough that the processor overlaps the loops over one tile, and so its streams of memory.
inline constexpr int64_t kTileSize = 256;
inline constexpr int64_t kPrefetchDistance = 2 * kTileSize;

// Adding these changes no bit. They stand in for an array that is not wanted, so that loops need
// neither a branch nor that array's memory.
template <typename T>
struct alignas(64) NegativeZeros {
  T values[kTileSize] = {};
  constexpr NegativeZeros() {
    for (T& value : values) value = -T(0);
  }
};

// Some elements of a leaf, all in T.
template <typename T>
struct Tile {
  int64_t size;
  const T *p, *g;
  T* slots[kMaxSlots];
  T decay;
  const T *decayed, *start;
  T* moved;

  T PlusDecay(T x, int64_t i) const { return x + decay * decayed[i]; }
  void Move(int64_t i, T change) const { moved[i] = start[i] + change; }
};

// What a pass over a leaf does.
struct Pass {
  bool reads_grad;  // Otherwise tile.g is null.
  bool moves;       // Otherwise tile.Move has no effect.
  bool checks_master = true;
};

template <typename T>
class Leaf {
 public:
  Leaf(Call& call, int64_t flags, int64_t slots, bool moves) : flags_(flags), slot_count_(slots) {
    const int64_t size = call.NextSize();
    row_size_ = call.NextRowSize();
    param_ = call.AnyFloats(size);
    const bool narrow = param_.Is16Bit() && std::is_same_v<T, float>;
    call.Require(narrow || (param_.dtype == kDtype<T> && !Has(kHasMaster)),
                 "a parameter has the wrong dtype or size");
    if (moves) call.Overwrite(param_);
    if (Has(kHasMaster)) master_ = Writable(call, moves);
    for (int k = 0; k < slots; ++k) slots_[k] = Writable(call, true);
    if (Has(kIsSparse)) ids_ = call.Input<int32_t>(id_count_ = call.NextSize());
    grad_ = Has(kIsSparse) ? call.Input(kDtype<T>, id_count_ * row_size_) : call.AnyFloats(size);
  }

  int64_t size() const { return param_.size; }
  bool Has(LeafFlags flag) const { return flags_ & flag; }

  // Calls work(tile) for each tile of the chunk. Returns whether any master was out of date.
  template <typename Work>
  bool ForEachTile(const Chunk& chunk, T decay, Pass pass, const Work& work) const {
    const auto [with_grad, moves, checks_master] = pass;
    static constexpr NegativeZeros<T> kNothing;
    alignas(64) T weights[kTileSize], grad[kTileSize], change[kTileSize];
    T* wide = !moves ? nullptr : param_.Is16Bit() ? master_ : static_cast<T*>(param_.data);
    bool edited = false;
    const int32_t* id = nullptr;
    if (with_grad && ids_) id = std::lower_bound(ids_, ids_ + id_count_, chunk.begin / row_size_);
    for (int64_t at = chunk.begin, end = at + chunk.size; at < end; at += kTileSize) {
      const int64_t n = std::min(kTileSize, end - at);
      if (param_.Is16Bit()) Prefetch(at + kPrefetchDistance, with_grad);
      const T* p = master_ ? master_ + at : Read(param_, at, n, weights);
      if (master_ && checks_master && TakeEdits(at, n, weights)) p = weights, edited = true;
      Tile<T> tile{n, p, nullptr, {}, 0, kNothing.values, kNothing.values, change};
      if (with_grad) tile.g = Has(kIsSparse) ? Spread(id, at, n, grad) : Read(grad_, at, n, grad);
      for (int k = 0; k < slot_count_; ++k) tile.slots[k] = slots_[k] + at;
      if (Has(kDecays)) tile.decay = decay, tile.decayed = tile.p;
      if (wide) tile.start = tile.p, tile.moved = wide + at;
      work(tile);
      if (moves && param_.Is16Bit()) Round(tile, at);
    }
    return edited;
  }

 private:
  T* Writable(Call& call, bool written) const {
    const Floats array = call.Input(kDtype<T>, size());
    if (written) call.Overwrite(array);
    return static_cast<T*>(array.data);
  }

  // Writes a 16-bit parameter. Without a master, tile.moved holds the change alone.
  void Round(const Tile<T> tile, int64_t at) const {
    if constexpr (std::is_same_v<T, float>) {
      param_.As16Bit([&](auto* param) {
        using Stored = Pointee<decltype(param)>;
        if (master_) {
          ForEach(tile.size, [=](int64_t i) { param[at + i] = Narrow<Stored>(tile.moved[i]); });
        } else {
          ForEach(tile.size, [=](int64_t i) {
            param[at + i] = Narrow<Stored>(tile.p[i] + Widen(Narrow<Stored>(tile.moved[i])));
          });
        }
      });
    }
  }

  template <typename S>
  static void PrefetchTile(const S* at) {
    for (size_t i = 0; i < kTileSize; i += 64 / sizeof(S)) __builtin_prefetch(at + i);
  }

  // Conversions take several loops, during each of which the other arrays would not be read.
  void Prefetch(int64_t at, bool with_grad) const {
    if (at + kTileSize > size()) return;
    param_.AsStored([&](auto* p) { PrefetchTile(p + at); });
    if (master_) PrefetchTile(master_ + at);
    for (int k = 0; k < slot_count_; ++k) PrefetchTile(slots_[k] + at);
    if (with_grad && !Has(kIsSparse)) grad_.AsStored([&](auto* g) { PrefetchTile(g + at); });
  }

  static const T* Read(const Floats& array, int64_t at, int64_t n, T* buffer) {
    if (array.dtype == kDtype<T>) return static_cast<const T*>(array.data) + at;
    array.AsStored([&](auto* x) { ForEach(n, [=](int64_t i) { buffer[i] = Widen(x[at + i]); }); });
    return buffer;
  }

  // A master holds where it still casts to the parameter; elsewhere the parameter was edited.
  // Returns whether any was, and if so fills the buffer with the right one of the two.
  bool TakeEdits(int64_t at, int64_t n, T* buffer) const {
    uint32_t edited = 0;
    if constexpr (std::is_same_v<T, float>) {
      param_.As16Bit([&, master = master_ + at](auto* param) {
        using Stored = Pointee<decltype(param)>;
        const Stored* p = param + at;
        for (int64_t i = 0; i < n; ++i) edited |= RoundedBits<Stored>(master[i]) ^ uint32_t(p[i]);
        if (!edited) return;
        ForEach(n, [=](int64_t i) {
          const T kept = master[i], given = Widen(p[i]);
          buffer[i] = Narrow<Stored>(kept) == p[i] ? kept : given;
        });
      });
    }
    return edited;
  }

  // A tile of the dense gradient. Leaves `id` at the first row that reaches beyond it.
  const T* Spread(const int32_t*& id, int64_t at, int64_t n, T* buffer) const {
    std::fill_n(buffer, n, 0);
    for (; id && id < ids_ + id_count_ && *id * row_size_ < at + n; ++id) {
      const int64_t row = *id * row_size_, from = std::max(row, at);
      const T* values = static_cast<const T*>(grad_.data) + (id - ids_) * row_size_;
      const int64_t count = std::min(row + row_size_, at + n) - from;
      if (count > 0) std::copy_n(values + (from - row), count, buffer + (from - at));
      if (row + row_size_ > at + n) break;
    }
    return buffer;
  }

  int64_t flags_, slot_count_, row_size_, id_count_ = 0;
  Floats param_, grad_;
  T *master_ = nullptr, *slots_[kMaxSlots] = {};
  const int32_t* ids_ = nullptr;
};

// One call of an optimizer's kernel. Numbers is a struct of T, with a method SlotCount.
template <typename T, typename Numbers>
struct Step {
  bool moves;
  T decay;
  Numbers numbers;
  std::vector<Leaf<T>> leaves;
  std::vector<Chunk> chunks;
  int64_t elements = 0;
  T* log;

  // Returns whether there is anything to do: the operands fit, and the step is not skipped.
  bool Read(Call& call) {
    const auto options = call.options;
    call.Require(options.size() >= 2 && options[1] <= kMaxSlots, "the options do not fit");
    if (call.error().failure()) return false;
    moves = options[0];
    const T* given = call.Input<T>(1 + sizeof(Numbers) / sizeof(T));
    const bool* skip = call.Input<bool>(1);
    log = call.Output<T>(options.size() - 2);
    for (size_t i = 2; i < options.size(); ++i)
      leaves.emplace_back(call, options[i], options[1], moves);
    if (call.Mismatched()) return false;

    decay = given[0];
    std::memcpy(&numbers, given + 1, sizeof(numbers));
    call.Require(options[1] == numbers.SlotCount(), "the number of slots does not fit");
    std::fill_n(log, leaves.size(), 1);
    for (size_t i = 0; i < leaves.size(); ++i) {
      AppendChunks(i, leaves[i].size(), chunks);
      elements += leaves[i].size();
    }
    return call.error().success() && !*skip;
  }
};

// Runs Numbers::Advance(tile), which updates the slots and moves each element.
template <typename T, typename Numbers>
void StepElementwise(Call& call) {
  Step<T, Numbers> step;
  if (!step.Read(call)) return;
  call.Run(step.chunks.size(), step.elements, [&](size_t i) {
    const Chunk& chunk = step.chunks[i];
    step.leaves[chunk.leaf].ForEachTile(chunk, step.decay, Pass{true, step.moves},
                                        [&](const Tile<T>& tile) { step.numbers.Advance(tile); });
  });
}

// Where eps is 0, 0/0 is 0.
template <typename T>
T DivideOrZero(T numerator, T denominator) {
  const T quotient = numerator / denominator;
  return denominator == 0 ? 0 : quotient;
}

}  // namespace jk
