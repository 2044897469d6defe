// What the optimizers' kernels share: all leaves of one call, read and written in small tiles.
//
// Options: whether to move the parameters, the number of slots, then each leaf's LeafFlags.
// Operands: weight decay and then the kernel's numbers, in one vector; skip; then for each leaf its
// parameter, [master], slots, [ascending row ids], gradient.
// Results: one logged number for each leaf; then for each leaf [parameter, [master]], slots.
#pragma once

#include <vector>

#include "handler.h"

#ifndef JK_TILE
#define JK_TILE 128
#define JK_AHEAD 0
#define JK_LOC 3
#endif
namespace jk {

// The same as in core/kernels.py. kSelected is for the kernel to interpret.
enum LeafFlags : int64_t { kHasMaster = 1, kIsSparse = 2, kDecays = 4, kSelected = 8 };

inline constexpr int kMaxSlots = 3;
// Small enough that the processor overlaps the loops over one tile, and so its streams of memory.
inline constexpr int64_t kTileSize = JK_TILE;

// Some elements of a leaf, all in T.
template <typename T>
struct Tile {
  int64_t begin, size;
  const T *p, *g;
  T* slots[kMaxSlots];
  bool decays;
  T decay;

  T PlusDecay(T x, int64_t i) const { return decays ? x + decay * p[i] : x; }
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

  // Calls work(tile) for each tile of the chunk. Without `with_grad`, tile.g is null.
  template <typename Work>
  void ForEachTile(const Chunk& chunk, T decay, bool with_grad, const Work& work) const {
    alignas(64) T weights[kTileSize], grad[kTileSize];
    const int32_t* id = nullptr;
    if (with_grad && ids_) id = std::lower_bound(ids_, ids_ + id_count_, chunk.begin / row_size_);
    for (int64_t at = chunk.begin, end = at + chunk.size; at < end; at += kTileSize) {
      const int64_t n = std::min(kTileSize, end - at);
#if JK_AHEAD
      Prefetch(at + JK_AHEAD, with_grad);
#endif
      Tile<T> tile{at, n, Weights(at, n, weights), nullptr, {}, Has(kDecays), decay};
      if (with_grad) tile.g = Has(kIsSparse) ? Spread(id, at, n, grad) : Read(grad_, at, n, grad);
      for (int k = 0; k < slot_count_; ++k) tile.slots[k] = slots_[k] + at;
      work(tile);
    }
  }

  // p += change, through the master if there is one.
  void Move(const Tile<T>& tile, const T* change) const {
    const T* p = tile.p;
    if (!param_.Is16Bit()) {
      T* out = static_cast<T*>(param_.data) + tile.begin;
      return ForEach(tile.size, [=](int64_t i) { out[i] += change[i]; });
    }
    if constexpr (std::is_same_v<T, float>) {
      param_.As16Bit([&](auto* param) {
        using Stored = Pointee<decltype(param)>;
        Stored* out = param + tile.begin;
        if (T* master = master_ ? master_ + tile.begin : nullptr) {
          ForEach(tile.size, [=](int64_t i) { out[i] = Narrow<Stored>(master[i] = p[i] + change[i]); });
        } else {
          ForEach(tile.size, [=](int64_t i) {
            out[i] = Narrow<Stored>(p[i] + Widen(Narrow<Stored>(change[i])));
          });
        }
      });
    }
  }

 private:
  T* Writable(Call& call, bool written) const {
    const Floats array = call.Input(kDtype<T>, size());
    if (written) call.Overwrite(array);
    return static_cast<T*>(array.data);
  }

  template <typename S>
  static void PrefetchTile(const S* at) {
    for (size_t i = 0; i < kTileSize; i += 64 / sizeof(S)) __builtin_prefetch(at + i, 0, JK_LOC);
  }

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

  // The master where it still casts to the parameter; elsewhere the parameter was edited.
  const T* Weights(int64_t at, int64_t n, T* buffer) const {
    if (!master_) return Read(param_, at, n, buffer);
    if constexpr (std::is_same_v<T, float>) {
      param_.As16Bit([&](auto* param) {
        ForEach(n, [buffer, p = param + at, master = master_ + at](int64_t i) {
          const T kept = master[i], edited = Widen(p[i]);
          buffer[i] = Narrow<Pointee<decltype(p)>>(kept) == p[i] ? kept : edited;
        });
      });
    }
    return buffer;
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
    for (size_t i = 2; i < options.size(); ++i) leaves.emplace_back(call, options[i], options[1], moves);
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

// Runs Numbers::Advance(tile, change), which updates the slots and writes each element's change.
template <typename T, typename Numbers>
void StepElementwise(Call& call) {
  Step<T, Numbers> step;
  if (!step.Read(call)) return;
  call.Run(step.chunks.size(), step.elements, [&](size_t i) {
    const Leaf<T>& leaf = step.leaves[step.chunks[i].leaf];
    alignas(64) T change[kTileSize];
    leaf.ForEachTile(step.chunks[i], step.decay, true, [&](const Tile<T>& tile) {
      step.numbers.Advance(tile, change);
      if (step.moves) leaf.Move(tile, change);
    });
  });
}

// Where eps is 0, 0/0 is 0.
template <typename T>
T DivideOrZero(T numerator, T denominator) {
  const T quotient = numerator / denominator;
  return denominator == 0 ? 0 : quotient;
}

}  // namespace jk
