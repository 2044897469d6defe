// Writes a large result past the caches. A plain store would first read the line that it replaces.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace jk {

#if defined(__x86_64__)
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
