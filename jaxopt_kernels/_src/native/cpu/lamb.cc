// LAMB for all leaves. The slots are m and v, and the log is each leaf's trust ratio r. Leaves that
// are not kSelected have r = 1.
#include <cmath>

#include "leaves.h"

namespace jk {
namespace {

// What the first pass finds in a chunk.
struct Measured {
  double pp = 0, uu = 0;
  bool edited = false;
};

template <typename T>
struct Lamb {
  T b1, one_minus_b1, b2, one_minus_b2, debias1, debias2, eps, min_ratio, max_ratio, lr;

  int SlotCount() const { return 2; }

  T Direction(const Tile<T>& tile, int64_t i, T m, T v) const {
    return tile.PlusDecay(DivideOrZero(m * debias1, std::sqrt(v * debias2) + eps), i);
  }

  Measured AdvanceMoments(const Leaf<T>& leaf, const Chunk& chunk, T decay) const {
    double pp[kLanes] = {}, uu[kLanes] = {};
    const Pass pass{/*reads_grad=*/true, /*moves=*/false};
    const bool edited = leaf.ForEachTile(chunk, decay, pass, [&](const Tile<T> tile) {
      T tile_pp[kLanes] = {}, tile_uu[kLanes] = {};
      ForEachLane(tile.size, [&, tile, h = *this](int64_t i, int lane) {
        const T p = tile.p[i], g = tile.g[i];
        const T m = h.b1 * tile.slots[0][i] + h.one_minus_b1 * g;
        const T v = h.b2 * tile.slots[1][i] + h.one_minus_b2 * (g * g);
        const T u = h.Direction(tile, i, m, v);
        tile.slots[0][i] = m, tile.slots[1][i] = v;
        tile_pp[lane] += p * p, tile_uu[lane] += u * u;
      });
      ForEach(kLanes, [&](int64_t lane) { pp[lane] += tile_pp[lane], uu[lane] += tile_uu[lane]; });
    });
    return {SumOfLanes(pp), SumOfLanes(uu), edited};
  }

  T TrustRatio(T pp, T uu) const {
    const T r = pp > 0 && uu > 0 ? std::sqrt(pp) / std::sqrt(uu) : 1;
    return std::min(std::max(r, min_ratio), max_ratio);
  }

  void Move(const Leaf<T>& leaf, const Chunk& chunk, T decay, T ratio, bool edited) const {
    const Pass pass{/*reads_grad=*/false, /*moves=*/true, /*checks_master=*/edited};
    leaf.ForEachTile(chunk, decay, pass, [&](const Tile<T> tile) {
      ForEach(tile.size, [tile, h = *this, pace = -lr * ratio](int64_t i) {
        tile.Move(i, pace * h.Direction(tile, i, tile.slots[0][i], tile.slots[1][i]));
      });
    });
  }
};

// A leaf's chunks, and how far its first pass has come.
struct Progress {
  size_t first = 0, count = 0;
  std::atomic<size_t> measured{0};
  std::atomic<bool> has_ratio{false};
};

template <typename T>
void Run(Call& call) {
  Step<T, Lamb<T>> step;
  if (!step.Read(call)) return;
  const auto& chunks = step.chunks;
  std::vector<Measured> found(chunks.size());
  std::vector<Progress> progress(step.leaves.size());
  for (size_t i = chunks.size(); i-- > 0;) {
    progress[chunks[i].leaf].first = i;
    ++progress[chunks[i].leaf].count;
  }

  auto measure = [&](size_t chunk) {
    const size_t i = chunks[chunk].leaf;
    found[chunk] = step.numbers.AdvanceMoments(step.leaves[i], chunks[chunk], step.decay);
    if (++progress[i].measured < progress[i].count) return;
    Measured total;
    for (size_t k = progress[i].first; k < progress[i].first + progress[i].count; ++k) {
      total.pp += found[k].pp, total.uu += found[k].uu;
    }
    if (step.leaves[i].Has(kSelected)) step.log[i] = step.numbers.TrustRatio(total.pp, total.uu);
    progress[i].has_ratio = true;
  };
  auto move = [&](size_t chunk) {
    const size_t i = chunks[chunk].leaf;
    while (!progress[i].has_ratio) std::this_thread::yield();
    step.numbers.Move(step.leaves[i], chunks[chunk], step.decay, step.log[i], found[chunk].edited);
  };

  // A leaf moves as soon as it is measured, and from its end, which is what the caches still hold.
  struct Task {
    size_t chunk;
    bool moves;
  };
  std::vector<Task> tasks;
  for (const Progress& leaf : progress) {
    for (size_t k = 0; k < leaf.count; ++k) tasks.push_back({leaf.first + k, false});
    for (size_t k = leaf.count; step.moves && k-- > 0;) tasks.push_back({leaf.first + k, true});
  }
  call.Run(tasks.size(), step.elements,
           [&](size_t i) { tasks[i].moves ? move(tasks[i].chunk) : measure(tasks[i].chunk); });
}

void StepLamb(Call& call) { call.NextDtype() == ffi::F64 ? Run<double>(call) : Run<float>(call); }

}  // namespace
}  // namespace jk

JK_EXPORT(jk_lamb, jk::StepLamb);
