// This step is bound by its number of instructions. So a lane takes a 32-bit word of four codes and
// parts them by shifting: vectors stay full, and little crosses between their lanes. It is several
// short loops, since in one the processor would stall behind each root and quotient.
#include "five_bytes.h"

namespace jk {
namespace {

constexpr int kInWord = 4, kWords = kTileSize / kInWord;
constexpr int kBlocks = kTileSize / kBlockSize, kBlockWords = kBlockSize / kInWord;
constexpr bool kIsLittleEndian = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__;
constexpr auto kMax = [](uint32_t a, uint32_t b) { return a > b ? a : b; };
constexpr auto kMin = [](uint32_t a, uint32_t b) { return a < b ? a : b; };

using Word __attribute__((may_alias, aligned(1))) = uint32_t;
using Weight = Split<int8_t>;

uint32_t Byte(uint32_t word, int j) { return word >> 8 * j & 0xFF; }
int32_t SignedByte(uint32_t word, int j) { return int32_t(word << (24 - 8 * j)) >> 24; }
uint32_t AsByte(uint32_t x, int j) { return (x & 0xFF) << 8 * j; }
// One of the four bfloat16s in two words, as a float's bits.
uint32_t Half(const Word* pair, int j) {
  return j % 2 ? pair[j / 2] & 0xFFFF0000 : pair[j / 2] << 16;
}
uint32_t AsHalf(uint32_t bits, int j) { return j % 2 ? bits & 0xFFFF0000 : bits >> 16; }

template <typename Element>
void ForEachInWord(const Element& element) {
  element(0), element(1), element(2), element(3);
}

// What the loops over a tile hand on, by word. The elements of a word lie in four arrays.
struct alignas(64) Scratch {
  float p[kInWord][kWords], m[kInWord][kWords], v[kInWord][kWords];
  uint32_t hashes[kInWord][kWords], of_block[kWords], tops[kWords], leasts[kWords];
};

struct FiveByteTile : TileNumbers<float> {
  Word *p, *rest, *g, *m, *v;
  uint16_t *m_ranges, *v_ranges;
  float decays;  // A bool would keep the loop from vectorising.

  FiveByteTile(const Leaf<float>& leaf, TileNumbers<float> numbers, int64_t at, int64_t end)
      : TileNumbers<float>(numbers), decays(leaf.Has(kDecays)) {
    auto words = [at](void* array, int bytes) {
      return reinterpret_cast<Word*>(static_cast<char*>(array) + at * bytes);
    };
    size = std::min(kTileSize, end - at);
    p = words(leaf.param.first, 2), rest = words(leaf.param.second, 1);
    g = words(leaf.grad.data, 2);
    m = words(leaf.slots[0].first, 1), v = words(leaf.slots[1].first, 1);
    m_ranges = static_cast<uint16_t*>(leaf.slots[0].second) + at / kBlockSize;
    v_ranges = static_cast<uint16_t*>(leaf.slots[1].second) + at / kBlockSize;
  }

  int64_t words() const { return size / kInWord; }
  int64_t blocks() const { return size / kBlockSize; }

  // Gives each word of a block value(block), plus `step` for each word before it.
  template <typename Value>
  void Spread(Scratch& x, const Value value, uint32_t step = 0) const {
    for (int64_t b = 0, count = blocks(); b < count; ++b) {
      uint32_t *words = x.of_block + b * kBlockWords, first = value(b);
#pragma GCC unroll 1  // Unrolled, the loop over blocks would be vectorised instead, with shuffles.
      for (int w = 0; w < kBlockWords; ++w) words[w] = first + step * w;
    }
  }

  template <typename With>
  void Gather(const uint32_t* by_word, uint32_t start, const With with, uint32_t* by_block) const {
    for (int64_t b = 0, count = blocks(); b < count; ++b) {
      uint32_t found = start;
#pragma GCC unroll 1
      for (int w = 0; w < kBlockWords; ++w) found = with(found, by_word[b * kBlockWords + w]);
      by_block[b] = found;
    }
  }

  // Asks for the next tile's part of a vector of words.
  __attribute__((always_inline)) void Prefetch(int64_t w) const {
    const int64_t i = kInWord * w, half_way = i + kInWord * kLanes / 2;
    Ahead::Of(rest, 1).Fetch(i), Ahead::Of(m, 1).Fetch(i), Ahead::Of(v, 1).Fetch(i);
    Ahead::Of(p, 2).Fetch(i), Ahead::Of(p, 2).Fetch(half_way);
    Ahead::Of(g, 2).Fetch(i), Ahead::Of(g, 2).Fetch(half_way);
  }
};

void Advance(const Adam<float> rule, const FiveByteTile tile, Scratch& x) {
  tile.Spread(x, [=](int64_t b) { return tile.m_ranges[b] << 16 | tile.v_ranges[b]; });
  ForEach(tile.words(), [&x, rule, tile](int64_t w) {
    const Directions of_m(x.of_block[w] >> 16);
    const Squares of_v(x.of_block[w] & 0xFFFF);
    const uint32_t m = tile.m[w], v = tile.v[w];
    uint32_t top = 0, least = UINT32_MAX;
    ForEachInWord([&](int j) {
      const float g = BitCast<float>(Half(tile.g + 2 * w, j)), square = of_v.Decode(Byte(v, j));
      float slots[] = {of_m.Decode(SignedByte(m, j), square), square};
      rule.Advance({g * tile.clip_shrink * tile.clip_factor, 0, 0}, slots);
      const uint32_t size = BitCast<uint32_t>(slots[1]);
      x.m[j][w] = slots[0], x.v[j][w] = slots[1], top = kMax(top, size), least = kMin(least, size);
    });
    x.tops[w] = top, x.leasts[w] = least;
  });
}

// Calls body(where the new weight goes, lane, the weight, its element, its slots).
template <typename Body>
void ForEachWeight(const FiveByteTile tile, Scratch& x, const Body body) {
  auto word = [&x, tile, body](int64_t w, int lane) {
    const uint32_t rest = tile.rest[w];
    ForEachInWord([&](int j) {
      const float p = Weight::Joined(Half(tile.p + 2 * w, j), SignedByte(rest, j));
      const float slots[] = {x.m[j][w], x.v[j][w]}, decay = tile.weight_decay * p;
      body(x.p[j][w], lane, p, Element<float>{0, tile.decays != 0 ? decay : -0.f, tile.lr}, slots);
    });
  };
  ForEachLane<kLanes>(tile.words(), word,
                      [=](int64_t w) __attribute__((always_inline)) { tile.Prefetch(w); });
}

void Measure(const Adam<float> rule, const FiveByteTile tile, Scratch& x, LaneSums& sums) {
  float pp[kLanes] = {}, uu[kLanes] = {};
  ForEachWeight(tile, x, [&, rule](float&, int lane, float p, Element<float> e, auto slots) {
    const float u = rule.Direction(e, slots);
    pp[lane] += p * p, uu[lane] += u * u;
  });
  ForEach(kLanes, [&](int64_t k) { sums.pp[k] += pp[k], sums.uu[k] += uu[k]; });
}

// Returns the sum of the squared changes.
template <bool kSums>
float Move(const Adam<float> rule, const FiveByteTile tile, Scratch& x) {
  float squares[kLanes] = {};
  ForEachWeight(tile, x, [&, rule](float& moved, int lane, float p, Element<float> e, auto slots) {
    const float change = rule.Change(e, slots);
    moved = Weight::Moved(p, change);
    if (kSums) squares[lane] += change * change;
  });
  return FoldLanes(squares);
}

// Leaves the hashes in `x`.
void StoreWeights(const FiveByteTile tile, Scratch& x, uint32_t key, const Runs runs, int64_t at) {
  auto first = [=](int64_t b) { return KeyFrom(key, runs.IndexInWhole(at + b * kBlockSize)); };
  tile.Spread(x, first, KeyFrom(0, kInWord));
  ForEach(tile.words(), [&x, tile](int64_t w) {
    uint32_t pair[2] = {}, rest = 0;
    ForEachInWord([&](int j) {
      const uint32_t hash = x.hashes[j][w] = Hash(x.of_block[w], j);
      const uint32_t bits = Weight::Rounded(x.p[j][w], hash * NoiseFactor(0));
      pair[j / 2] |= AsHalf(Weight::Nearest(bits), j), rest |= AsByte(bits >> 8, j);
    });
    tile.p[2 * w] = pair[0], tile.p[2 * w + 1] = pair[1], tile.rest[w] = rest;
  });
}

// Leaves the directions in `x.m`.
void StoreSquares(const FiveByteTile tile, Scratch& x) {
  uint32_t tops[kBlocks], leasts[kBlocks], ranges[kBlocks];
  tile.Gather(x.tops, 0, kMax, tops), tile.Gather(x.leasts, UINT32_MAX, kMin, leasts);
  ForEach(tile.blocks(), [&](int64_t b) { ranges[b] = Squares::Range(tops[b], leasts[b]); });
  tile.Spread(x, [&, tile](int64_t b) { return tile.v_ranges[b] = ranges[b]; });
  ForEach(tile.words(), [&x, tile](int64_t w) {
    const Squares format(x.of_block[w]);
    uint32_t codes = 0, top = 0;
    ForEachInWord([&](int j) {
      const uint32_t code = format.Encode(x.v[j][w], x.hashes[j][w] * NoiseFactor(2));
      top = kMax(top, SizeOf(x.m[j][w] *= Directions::InverseRoot(format.Decode(code))));
      codes |= code << 8 * j;
    });
    const bool is_spoiled = x.of_block[w] == kSpoiled;
    tile.v[w] = is_spoiled ? 0 : codes, x.tops[w] = is_spoiled ? kHugeSize : top;
  });
}

void StoreDirections(const FiveByteTile tile, Scratch& x) {
  uint32_t tops[kBlocks], ranges[kBlocks];
  tile.Gather(x.tops, 0, kMax, tops);
  ForEach(tile.blocks(), [&](int64_t b) { ranges[b] = Directions::Range(tops[b]); });
  tile.Spread(x, [&, tile](int64_t b) { return tile.m_ranges[b] = ranges[b]; });
  ForEach(tile.words(), [&x, tile](int64_t w) {
    const Directions format(x.of_block[w]);
    uint32_t codes = 0;
    ForEachInWord([&](int j) {
      codes |= AsByte(format.Encode(x.m[j][w], x.hashes[j][w] * NoiseFactor(1)), j);
    });
    tile.m[w] = x.of_block[w] == kSpoiled ? 0 : codes;
  });
}

}  // namespace

bool IsFiveBytes(const Leaf<float>& leaf, const Pass& pass) {
  const bool rounds_gradient = leaf.Has(kIsClipped) && leaf.Has(kRoundsClipped);
  return kIsLittleEndian && leaf.slots[0].kind == Storage::kDirections &&
         leaf.line % kBlockSize == 0 && leaf.param.second_bytes == 1 && !leaf.Has(kHasTerms) &&
         leaf.grad.dtype == ffi::BF16 && !rounds_gradient &&
         (pass.measures || (pass.moves && !leaf.change));
}

void StepFiveBytes(int32_t max_isa, const Adam<float>& rule, const Step<float>& step,
                   const Chunk& chunk, float ratio, LaneSums* sums, double* moved) {
  const Leaf<float>& leaf = step.leaves[chunk.leaf];
  const auto numbers = NumbersOf(step, chunk.leaf, ratio, leaf.Has(kIsClipped));
  const uint32_t key = FoldIn(*step.noise_key, leaf.salt);
  RunVectorised(max_isa, [&] {
    Scratch x;
    for (int64_t at = chunk.begin, end = at + chunk.size; at < end; at += kTileSize) {
      const FiveByteTile tile(leaf, numbers, at, end);
      Advance(rule, tile, x);
      if (sums) {
        Measure(rule, tile, x, *sums);
        continue;
      }
      if (moved) {
        *moved += Move<true>(rule, tile, x);
      } else {
        Move<false>(rule, tile, x);
      }
      StoreWeights(tile, x, key, leaf.runs, at), StoreSquares(tile, x), StoreDirections(tile, x);
    }
  });
}

}  // namespace jk
