// Each optimizer's kernel: its arithmetic from math/, in loops over a tile.
#include "../ffi/rules.h"
#include "tile.h"

namespace jk {
namespace {

// Calls body(i, lane, element, slots) for each element, with its slots in registers.
template <typename T, typename Rule, typename AnyTile, typename Body>
void ForEachElement(const AnyTile tile, const Body body) {
  ForEachLane<AnyTile::kWidth>(
      tile.size,
      [=](int64_t i, int lane) {
        T slots[Rule::kSlots];
        for (int k = 0; k < Rule::kSlots; ++k) slots[k] = tile.Slot(k, i);
        body(i, lane, tile.At(i), slots);
      },
      [=](int64_t i) __attribute__((always_inline)) { tile.Prefetch(Rule::kSlots, i); });
}

template <typename T, typename Rule>
class Loops final : TileRule<T> {
 public:
  static void Run(Call& call) { StepLeaves<T>(call, Loops(call)); }

 private:
  static constexpr bool kHasRatio = std::is_same_v<Rule, Adam<T>>,
                        kIsFloat = std::is_same_v<T, float>;

  explicit Loops(Call& call) : rule_(call), max_isa_(call.max_isa) {
    this->slot_count = Rule::kSlots, this->decay_enters_slots = Rule::kDecayEntersSlots;
    if constexpr (kHasRatio) this->adam = &rule_;
  }

  void Advance(const Tile<T>& tile) const override { Loop<true, false>(tile); }
  void AdvanceAndMove(const Tile<T>& tile, double* moved) const override {
    Moving<true>(tile, moved);
  }
  void AdvanceAndMove(const SixByteTile<T>& tile, double* moved) const override {
    if constexpr (kIsFloat) Moving<true>(tile, moved);
  }
  void AdvanceAndMeasure(const Tile<T>& tile, LaneSums& sums) const override {
    if constexpr (kHasRatio) Measure(tile, sums);
  }
  void AdvanceAndMeasure(const SixByteTile<T>& tile, LaneSums& sums) const override {
    if constexpr (kHasRatio && kIsFloat) Measure(tile, sums);
  }
  void Move(const Tile<T>& tile, double* moved) const override {
    if constexpr (kHasRatio) Moving<false>(tile, moved);
  }

  template <bool kAdvances, typename AnyTile>
  void Moving(const AnyTile& tile, double* moved) const {
    moved ? Loop<kAdvances, true, true>(tile, moved) : Loop<kAdvances, true>(tile);
  }

  template <bool kAdvances, bool kMoves, bool kSums = false, typename AnyTile>
  void Loop(const AnyTile& tile, double* moved = nullptr) const {
    RunVectorised(max_isa_, [&] {
      T squares[AnyTile::kWidth] = {};
      auto element = [&squares, tile, rule = rule_](int64_t i, int lane, Element<T> e, T* slots) {
        if constexpr (kAdvances) {
          rule.Advance(e, slots);
          for (int k = 0; k < Rule::kSlots; ++k) tile.SetSlot(k, i, slots[k]);
        }
        const T change = kMoves ? rule.Change(e, slots) : 0;
        if (kMoves) tile.Move(i, change);
        if (kSums) squares[lane] += change * change;
      };
      ForEachElement<T, Rule>(tile, element);
      for (int at = 0; kSums && at < AnyTile::kWidth; at += kLanes)
        *moved += FoldLanes(squares + at);
    });
  }

  template <typename AnyTile>
  void Measure(const AnyTile& tile, LaneSums& sums) const {
    RunVectorised(max_isa_, [&] {
      T pp[AnyTile::kWidth] = {}, uu[AnyTile::kWidth] = {};
      ForEachElement<T, Rule>(tile,
                              [&, tile, rule = rule_](int64_t i, int lane, Element<T> e, T* slots) {
                                const T p = tile.Param(i);
                                rule.Advance(e, slots);
                                if constexpr (AnyTile::kStoresWhileMeasuring)
                                  tile.SetSlot(0, i, slots[0]), tile.SetSlot(1, i, slots[1]);
                                const T u = rule.Direction(e, slots);
                                pp[lane] += p * p, uu[lane] += u * u;
                              });
      for (int at = 0; at < AnyTile::kWidth; at += kLanes) {
        ForEach(kLanes, [&](int64_t k) { sums.pp[k] += pp[at + k], sums.uu[k] += uu[at + k]; });
      }
    });
  }

  Rule rule_;
  int32_t max_isa_;
};

[[maybe_unused]] const bool exported = ExportRules<Call, Loops>();

}  // namespace
}  // namespace jk
