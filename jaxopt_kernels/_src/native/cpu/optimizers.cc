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
class Loops : public TileRule<T> {
 public:
  explicit Loops(Call& call) : rule_(call), max_isa_(call.max_isa) {}

  bool DecayEntersSlots() const override { return Rule::kDecayEntersSlots; }
  void Advance(const Tile<T>& tile) const override { Run<true, false>(tile); }
  void AdvanceAndMove(const Tile<T>& tile) const override { Run<true, true>(tile); }
  void AdvanceAndMove(const SixByteTile<T>& tile) const override {
    if constexpr (std::is_same_v<T, float>) Run<true, true>(tile);
  }

 protected:
  template <bool kAdvances, bool kMoves, typename AnyTile>
  void Run(const AnyTile& tile) const {
    RunVectorised(max_isa_, [&] {
      ForEachElement<T, Rule>(tile,
                              [tile, rule = rule_](int64_t i, int, Element<T> element, T* slots) {
                                if constexpr (kAdvances) {
                                  rule.Advance(element, slots);
                                  for (int k = 0; k < Rule::kSlots; ++k)
                                    tile.SetSlot(k, i, slots[k]);
                                }
                                if constexpr (kMoves) tile.Move(i, rule.Change(element, slots));
                              });
    });
  }

  Rule rule_;
  int32_t max_isa_;
};

template <typename T>
class AdamLoops final : public Loops<T, Adam<T>>, public MeasuringRule<T> {
 public:
  explicit AdamLoops(Call& call) : Loops<T, Adam<T>>(call), ratio_(call) {}

  void AdvanceAndMeasure(const Tile<T>& tile, LaneSums& sums) const override {
    Measure(tile, sums);
  }
  void AdvanceAndMeasure(const SixByteTile<T>& tile, LaneSums& sums) const override {
    if constexpr (std::is_same_v<T, float>) Measure(tile, sums);
  }
  void Move(const Tile<T>& tile) const override { this->template Run<false, true>(tile); }
  T Ratio(T pp, T uu) const override { return ratio_.Of(pp, uu); }

 private:
  template <typename AnyTile>
  void Measure(const AnyTile& tile, LaneSums& sums) const {
    RunVectorised(this->max_isa_, [&] {
      T pp[AnyTile::kWidth] = {}, uu[AnyTile::kWidth] = {};
      ForEachElement<T, Adam<T>>(
          tile, [&, tile, rule = this->rule_](int64_t i, int lane, Element<T> element, T* slots) {
            const T p = tile.Param(i);
            rule.Advance(element, slots);
            if constexpr (AnyTile::kStoresWhileMeasuring)
              tile.SetSlot(0, i, slots[0]), tile.SetSlot(1, i, slots[1]);
            const T u = rule.Direction(element, slots);
            pp[lane] += p * p, uu[lane] += u * u;
          });
      for (int at = 0; at < AnyTile::kWidth; at += kLanes) {
        ForEach(kLanes, [&](int64_t k) { sums.pp[k] += pp[at + k], sums.uu[k] += uu[at + k]; });
      }
    });
  }

  TrustRatio<T> ratio_;
};

template <typename T, typename Rule>
struct Stepper {
  static void Run(Call& call) { StepLeaves<T>(call, Rule::kSlots, Loops<T, Rule>(call)); }
};

template <typename T>
struct Stepper<T, Adam<T>> {
  static void Run(Call& call) {
    const AdamLoops<T> loops(call);
    StepLeaves<T>(call, Adam<T>::kSlots, loops, &loops);
  }
};

[[maybe_unused]] const bool exported = ExportRules<Call, Stepper>();

}  // namespace
}  // namespace jk
