// LAMB's first pass for all leaves: advances m and v in place and returns |p|^2 and |u|^2.
//
// Operands: skip, coefficients[7], weight decay[leaves], then p, g, m, v for each leaf, then the
// ascending row ids of each leaf in `sparse_leaves`, whose g holds only those rows.
// Results: squared norms[leaves, 2], then m, v for each leaf.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "isa.h"
#include "operands.h"
#include "parallel.h"

namespace jk {
namespace {

template <typename T>
struct Coefficients {
  T b1, one_minus_b1, b2, one_minus_b2, debias1, debias2, eps;
};

template <typename T>
struct Gradient {
  const T* values;
  bool sparse = false;
  const int32_t* ids = nullptr;
  int64_t id_count = 0, row_size = 0;

  // The dense gradient of one chunk. For a sparse one it is built in a buffer that stays in cache.
  const T* Read(const Chunk& chunk) const {
    if (!sparse) return values + chunk.begin;
    thread_local std::vector<T> buffer;
    buffer.assign(chunk.size, 0);
    const int64_t end = chunk.begin + chunk.size;
    const int32_t* id = std::lower_bound(ids, ids + id_count, chunk.begin / row_size);
    for (; id < ids + id_count && *id * row_size < end; ++id) {
      const int64_t row = *id * row_size, from = std::max(row, chunk.begin);
      const int64_t count = std::min(row + row_size, end) - from;
      if (count <= 0) continue;  // Only if the ids do not ascend.
      std::copy_n(values + (id - ids) * row_size + (from - row), count, &buffer[from - chunk.begin]);
    }
    return buffer.data();
  }
};

template <typename T>
struct Leaf {
  const T* p;
  Gradient<T> g;
  T *m, *v;
  T decay;
};

struct SquaredNorms {
  double p = 0, u = 0;
};

// One accumulator per lane of the widest vector, so that every instruction set sums alike.
constexpr int kLanes = 16;

template <typename T>
SquaredNorms Advance(const Coefficients<T> c, const T decay, const int64_t size,
                     const T* __restrict p, const T* __restrict g, T* __restrict m,
                     T* __restrict v) {
  T pp[kLanes] = {}, uu[kLanes] = {};
  auto element = [&](int64_t i, int lane) {
    m[i] = c.b1 * m[i] + c.one_minus_b1 * g[i];
    v[i] = c.b2 * v[i] + c.one_minus_b2 * (g[i] * g[i]);
    const T denominator = std::sqrt(v[i] * c.debias2) + c.eps;
    const T adam = m[i] * c.debias1 / denominator;
    const T u = (denominator == 0 ? 0 : adam) + decay * p[i];
    pp[lane] += p[i] * p[i];
    uu[lane] += u * u;
  };
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
#pragma GCC unroll 1  // Unrolled, it would no longer be a loop to vectorise.
    for (int lane = 0; lane < kLanes; ++lane) element(i + lane, lane);
  }
  for (int lane = 0; i + lane < size; ++lane) element(i + lane, lane);

  SquaredNorms sums;
  for (int lane = 0; lane < kLanes; ++lane) sums.p += pp[lane], sums.u += uu[lane];
  return sums;
}

template <ffi::DataType dtype>
ffi::Error Run(ffi::ThreadPool& pool, int32_t max_isa, ffi::Span<const int64_t> sparse_leaves,
               bool skip, ffi::RemainingArgs args, ffi::RemainingRets results) {
  using T = ffi::NativeType<dtype>;
  Operands<dtype> operands(args, results);
  const int64_t count = operands.Size(1);
  const T* numbers = operands.Input(0, sizeof(Coefficients<T>) / sizeof(T));
  const T* decay = operands.Input(1, count);
  T* norms = operands.Output(0, 2 * count);

  std::vector<Leaf<T>> leaves;
  std::vector<Chunk> chunks;
  size_t next_sparse = 0;
  for (int64_t i = 0; i < count && operands.error().success(); ++i) {
    const size_t arg = 2 + 4 * i, result = 1 + 2 * i;
    const int64_t size = operands.Size(arg);
    Gradient<T> g;
    if (next_sparse < sparse_leaves.size() && sparse_leaves[next_sparse] == i) {
      const size_t ids = 2 + 4 * count + next_sparse++;
      const int64_t id_count = operands.Size(ids), row_size = operands.RowSize(arg);
      g = {operands.Input(arg + 1, id_count * row_size), true, operands.Ids(ids, id_count),
           id_count, row_size};
    } else {
      g = {operands.Input(arg + 1, size)};
    }
    leaves.push_back({operands.Input(arg, size), g, operands.InPlace(arg + 2, result, size),
                      operands.InPlace(arg + 3, result + 1, size), decay[i]});
    if (!skip) AppendChunks(i, size, chunks);
  }
  if (operands.error().failure()) return operands.error();

  Coefficients<T> coefficients;
  std::memcpy(&coefficients, numbers, sizeof(coefficients));
  std::vector<SquaredNorms> partial(chunks.size()), total(count);
  ForEachChunk(pool, chunks, [&](size_t i) {
    const Leaf<T>& leaf = leaves[chunks[i].leaf];
    const int64_t at = chunks[i].begin;
    const T* g = leaf.g.Read(chunks[i]);
    RunVectorised(max_isa, [&] {
      partial[i] = Advance(coefficients, leaf.decay, chunks[i].size, leaf.p + at, g, leaf.m + at,
                           leaf.v + at);
    });
  });

  for (size_t i = 0; i < chunks.size(); ++i) {
    total[chunks[i].leaf].p += partial[i].p;
    total[chunks[i].leaf].u += partial[i].u;
  }
  for (int64_t i = 0; i < count; ++i) norms[2 * i] = total[i].p, norms[2 * i + 1] = total[i].u;
  return ffi::Error::Success();
}

ffi::Error LambMoments(ffi::ThreadPool pool, int32_t max_isa,
                       ffi::Span<const int64_t> sparse_leaves, ffi::BufferR0<ffi::PRED> skip,
                       ffi::RemainingArgs args, ffi::RemainingRets results) {
  const auto first = args.get<ffi::AnyBuffer>(0);
  const bool is_double = first.has_value() && first->element_type() == ffi::F64;
  const auto run = is_double ? Run<ffi::F64> : Run<ffi::F32>;
  return run(pool, max_isa, sparse_leaves, *skip.typed_data(), args, results);
}

}  // namespace
}  // namespace jk

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jk_lamb_moments, jk::LambMoments,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<int32_t>("max_isa")
                                  .Attr<xla::ffi::Span<const int64_t>>("sparse_leaves")
                                  .Arg<xla::ffi::BufferR0<xla::ffi::PRED>>()
                                  .RemainingArgs()
                                  .RemainingRets());
#pragma GCC visibility pop
