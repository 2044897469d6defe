// Splits work into fixed tasks and runs them on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>
#include <memory>
#include <new>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jk {

// Fixed, so that sums are taken in one order whatever the number of threads.
inline constexpr int64_t kChunkSize = 65536;
// Waking a thread costs about as much as this many elements.
inline constexpr int64_t kMinElementsPerThread = kChunkSize;

inline int64_t CeilDivide(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Chunk {
  size_t leaf;
  int64_t begin, size;
};

inline void AppendChunks(size_t leaf, int64_t size, std::vector<Chunk>& chunks, int64_t first = 0) {
  for (int64_t begin = 0; begin < size; begin += kChunkSize) {
    chunks.push_back({leaf, first + begin, std::min(kChunkSize, size - begin)});
  }
}

// Calls work(i) for each task i, and returns when all are done. The caller takes tasks too and
// waits only for those already running, so a busy or one-thread pool cannot deadlock it. Tasks
// start in order, so one may wait for an earlier one.
template <typename Work>
void ForEachTask(xla::ffi::ThreadPool& pool, size_t count, int64_t elements, const Work& work) {
  const int64_t threads = std::min(pool.num_threads(), elements / kMinElementsPerThread);
  struct Progress {
    std::atomic<size_t> next{0}, done{0};
    std::atomic<bool> out_of_memory{false};
  };
  // Shared, because a helper may start after this call has returned. It then finds no work.
  auto progress = std::make_shared<Progress>();
  auto drain = [progress, count, work = &work] {
    for (size_t i; (i = progress->next.fetch_add(1)) < count; progress->done.fetch_add(1)) {
      try {
        (*work)(i);
      } catch (const std::bad_alloc&) {
        progress->out_of_memory = true;
      }
    }
  };

  if (threads > 1) {
    std::fenv_t callers;  // Helpers must flush subnormals exactly as the caller does.
    std::fegetenv(&callers);
    for (int64_t helper = 1; helper < threads; ++helper) {
      pool.Schedule([drain, callers] {
        std::fenv_t own;
        std::fegetenv(&own);
        std::fesetenv(&callers);
        drain();
        std::fesetenv(&own);
      });
    }
  }
  drain();
  while (progress->done.load() < count) std::this_thread::yield();
  if (progress->out_of_memory) throw std::bad_alloc();
}

// Calls work(i) for each of `count` rows. A row belongs to the chunk in which it starts.
template <typename Work>
void ForEachRow(xla::ffi::ThreadPool& pool, int64_t count, int64_t row_size, const Work& work) {
  const int64_t size = count * row_size;
  const int64_t step = kChunkSize / 4;  // Scattered rows cost more than elements in a row.
  ForEachTask(pool, CeilDivide(size, step), size, [&](int64_t chunk) {
    const int64_t begin = chunk * step, end = std::min(begin + step, size);
    for (int64_t row = CeilDivide(begin, row_size); row * row_size < end; ++row) work(row);
  });
}

}  // namespace jk
