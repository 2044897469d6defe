// One read of many arrays, or of the merged rows of many tables: the sum of their squares.
#include "elements.h"
#include "listing.h"

namespace jk::cuda {
namespace {

// Σx², which may overflow, and Σ(shrink·x)², which does not.
template <typename T>
struct Result {
  const T* numbers;
  T shrink;
  T* sums = nullptr;
  bool* is_finite = nullptr;  // In their place. With a shrink of 0, the second is 0 or NaN.
};

template <typename Formats, typename Cover>
struct SquareSums {
  using T = typename Formats::Number;
  using Shared = BlockSums<T, 2>;
  Result<T> result;
  Partials partials;
  Grid grid = {};
  Cover covers[kMaxLeaves] = {};

  JK_DEVICE void operator()(int block, Shared& shared) const {
    const Share share = grid.Find(block);
    const T shrink = LookUp(result.shrink, result.numbers);
    shared.Gather([&](int thread, T* sums) {
      auto visit = [&](auto width, Place, const auto& values, bool) {
        const auto x = values();
        ForEachIndex<decltype(width)::value>(
            [&](int e) { sums[0] += x[e] * x[e], sums[1] += (x[e] * shrink) * (x[e] * shrink); });
      };
      covers[share.leaf].template ForEachPack<Formats, 4>(share, thread, visit);
    });
    EachThread([&](int thread) {
      if (thread) return;
      // Shrunk, the squares of ordinary numbers underflow in T.
      const double plain = shared[0];
      double* own = partials.sums + 2 * partials.grid.BlockOf(share);
      own[0] = plain, own[1] = std::isinf(plain) ? shared[1] : plain * shrink * shrink;
    });
  }
};

template <typename T>
struct Total {
  using Shared = BlockSums<double, 2>;
  Result<T> result;
  const double* partials;
  int64_t blocks;

  JK_DEVICE void operator()(int, Shared& shared) const {
    shared.Collect(partials, {0, blocks});
    EachThread([&](int n) {
      if (n < 2 && result.sums) result.sums[n] = static_cast<T>(shared[n]);
      if (n == 0 && result.is_finite) *result.is_finite = shared[1] == 0;
    });
  }
};

template <typename T, typename Cover>
void SumSquaresOf(Call& call, const std::vector<Cover>& covers, Result<T> result) {
  int64_t blocks = 0, done = 0;
  for (const Cover& cover : covers) blocks += cover.Blocks();
  double* partials = call.Scratch<double>(2 * blocks);
  if (call.error().failure()) return;
  InBatches(covers, [&](const Cover* batch, int count) {
    Partials own{partials + 2 * done};
    for (int i = 0; i < count; ++i) own.grid.Add(batch[i].Blocks());
    Grid left = own.grid;
    auto launch = [&](auto formats) {
      using Formats = decltype(formats);
      SquareSums<Formats, Cover> kernel{result, own};
      kernel.grid = left.Take([&](int i) { return Suits<Formats>(batch[i]); });
      std::copy_n(batch, count, kernel.covers);
      call.Launch(kernel.grid.blocks(), kernel);
    };
    if constexpr (std::is_same_v<T, float>) {
      launch(Float32());
      if constexpr (std::is_same_v<Cover, Elements>) launch(NarrowGradients());
    }
    launch(AnyFormats<T>());
    done += own.grid.blocks();
  });
  call.Launch(1, Total<T>{result, partials, blocks});
}

std::vector<Elements> AllOperands(Call& call) {
  std::vector<Elements> arrays;
  while (call.HasNext()) arrays.emplace_back(call.AnyFloats(call.NextSize()));
  return arrays;
}

template <typename T>
Result<T> SumsOf(Call& call) {
  return {call.Numbers<T>(), T(call.Number("shrink")), call.Output<T>(2)};
}

void AllFinite(Call& call) {
  const std::vector<Elements> arrays = AllOperands(call);
  bool* is_finite = call.Output<bool>(1);
  if (!call.IsReady()) return;
  auto is_double = [](const Elements& x) { return x.values.dtype == ffi::F64; };
  std::any_of(arrays.begin(), arrays.end(), is_double)
      ? SumSquaresOf<double>(call, arrays, {nullptr, 0, nullptr, is_finite})
      : SumSquaresOf<float>(call, arrays, {nullptr, 0, nullptr, is_finite});
}

template <typename T>
void SumSquares(Call& call) {
  const std::vector<Elements> arrays = AllOperands(call);
  const Result<T> result = SumsOf<T>(call);
  if (call.IsReady()) SumSquaresOf(call, arrays, result);
}

template <typename T>
void MergedSquares(Call& call) {
  std::vector<Terms> terms;
  for (size_t i = 0; i < Terms::CountIn(call); ++i) terms.emplace_back(call, i);
  std::vector<Listing> listings = ListTables(call, terms);
  const Result<T> result = SumsOf<T>(call);
  if (!call.IsReady()) return;
  SumPieces<T>(call, listings);
  SumSquaresOf(call, listings, result);
}

JK_EXPORT(jk_all_finite, AllFinite);
JK_EXPORT(jk_sum_squares, ByPrecision<SumSquares<float>, SumSquares<double>>);
JK_EXPORT(jk_merged_squares, ByPrecision<MergedSquares<float>, MergedSquares<double>>);

}  // namespace
}  // namespace jk::cuda
