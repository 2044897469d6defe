// Whether no operand holds an inf or a NaN.
#include <vector>

#include "handler.h"

namespace jk {
namespace {

// An inf or a NaN has every bit of its exponent set.
template <typename Bits>
bool AreFinite(const void* data, const Chunk& chunk, Bits exponent) {
  const char* bytes = static_cast<const char*>(data) + chunk.begin * sizeof(Bits);
  Bits found = 0;
  for (int64_t i = 0; i < chunk.size; ++i) {
    Bits bits;
    std::memcpy(&bits, bytes + i * sizeof(Bits), sizeof(Bits));
    found |= (bits & exponent) == exponent;
  }
  return !found;
}

bool AreFinite(const Floats& array, const Chunk& chunk) {
  if (array.dtype == ffi::F64) return AreFinite<uint64_t>(array.data, chunk, 0x7FFull << 52);
  if (array.dtype == ffi::F32) return AreFinite<uint32_t>(array.data, chunk, kInfinityBits);
  return AreFinite<uint16_t>(array.data, chunk, array.dtype == ffi::BF16 ? 0x7F80 : 0x7C00);
}

void AllFinite(Call& call) {
  std::vector<Floats> arrays;
  std::vector<Chunk> chunks;
  int64_t elements = 0;
  while (call.HasNext()) {
    arrays.push_back(call.AnyFloats(call.NextSize()));
    AppendChunks(arrays.size() - 1, arrays.back().size, chunks);
    elements += arrays.back().size;
  }
  bool* result = call.Output<bool>(1);
  if (call.Mismatched()) return;

  std::atomic<bool> finite{true};
  call.Run(chunks.size(), elements, [&](size_t i) {
    if (finite && !AreFinite(arrays[chunks[i].leaf], chunks[i])) finite = false;
  });
  *result = finite;
}

}  // namespace
}  // namespace jk

JK_EXPORT(jk_all_finite, jk::AllFinite);
