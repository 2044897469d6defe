// Writes a large result faster than plain stores would.
#pragma once

#include "call.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif
#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace jk {

#if defined(MADV_HUGEPAGE) && defined(MADV_POPULATE_WRITE)
// A result that was not donated often lies in memory that the process has yet to touch. Faulting
// that in 4 KB at a time takes several times as long as writing it. So this maps it at once, in
// huge pages where Linux gives them. It changes no byte, so a failure is harmless.
inline void MapPages(Call& call, void* result, size_t bytes) {
  constexpr uintptr_t kHuge = 2 << 20;
  if (bytes < 2 * kHuge) return;
  const uintptr_t page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<uintptr_t>(result);
  const uintptr_t begin = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  // A heap grows and shrinks at its end, so the last page is the first to be new.
  unsigned char resident = 0;
  if (mincore(reinterpret_cast<void*>(end - page), page, &resident) || resident & 1) return;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  // One thread for each huge page. Two that faulted on the same one would both clear it.
  const uintptr_t first = begin / kHuge * kHuge;
  call.Run(CeilDivide(end - first, kHuge), bytes, [=](int64_t i) {
    const uintptr_t from = std::max(begin, first + i * kHuge);
    const uintptr_t to = std::min(end, first + (i + 1) * kHuge);
    madvise(reinterpret_cast<void*>(from), to - from, MADV_POPULATE_WRITE);
  });
}
#else
inline void MapPages(Call&, void*, size_t) {}
#endif

#if defined(__x86_64__)
// Streaming writes past the caches, where a plain store would first read the line that it replaces.
// A smaller result is better left in the cache, for whatever reads it next.
inline bool ShouldStream(const void* result, size_t bytes) {
  return bytes >= 16 << 20 && reinterpret_cast<uintptr_t>(result) % 16 == 0;
}

// Both pointers are multiples of 16.
inline void Stream(void* to, const void* from, size_t bytes) {
  __m128i* out = static_cast<__m128i*>(to);
  const __m128i* in = static_cast<const __m128i*>(from);
  for (; bytes >= 16; bytes -= 16) _mm_stream_si128(out++, *in++);
  if (bytes) std::memcpy(out, in, bytes);
}

// Lets other threads see what this one streamed.
inline void EndStream() { _mm_sfence(); }
#else
inline bool ShouldStream(const void*, size_t) { return false; }
inline void Stream(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
inline void EndStream() {}
#endif

}  // namespace jk
