// Stands in for CUDA in native/cuda/device.h, so that the kernels' own source runs on a CPU.
//
// Blocks run in turn, and so do a block's threads from one barrier or shuffle to the next. That
// checks indexing, arithmetic and that no order matters. It says nothing of speed, or of nvcc's
// code.
#pragma once

#include <cstring>
#include <functional>

#define JK_DEVICE inline
#define JK_UNROLL
#define JK_UNROLL_BY(count)
#define CUDART_VERSION 13000

namespace jk::cuda {

using Stream = ffi::ThreadPool;
using StreamContext = ffi::ThreadPool;

// In emulated_runtime.cc.
enum cudaError_t { cudaSuccess, cudaErrorNoKernelImageForDevice };
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor };
struct cudaFuncAttributes {};
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* entry);
const char* cudaGetErrorString(cudaError_t code);
bool IsLoaded(const void* entry);

// In emulated_warps.cc.
using ThreadWork = std::function<void(int)>;
void EachThread(const ThreadWork& work);
int LaneInWarp();
uint64_t ShuffleBits(uint32_t mask, uint64_t bits, int lane);

template <typename T>
T Shuffle(uint32_t mask, T x, int lane) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  return BitCast<T>(Bits(ShuffleBits(mask, BitCast<Bits>(x), lane)));
}

inline void Store128Bits(void* place, const uint32_t* x) {
  if (!IsAligned(place, 16)) __builtin_trap();
  std::memcpy(place, x, 16);
}

// While one of these lives, the call's buffers can be reached.
struct OnDevice {
  explicit OnDevice(const char* kernel_name);
  ~OnDevice();
};

// Whether blocks and threads run from the last to the first.
bool IsReversed();
// What memory holds before it is written.
inline int Garbage() { return IsReversed() ? 0x55 : 0xFF; }

template <typename Kernel>
const void* EntryOf() {
  static char entry;
  return &entry;
}

template <typename Kernel>
const char* Enqueue(const void* entry, Stream, int blocks, const Kernel& kernel) {
  if (!IsLoaded(entry)) return "emulator: it was not loaded beforehand";
  const OnDevice launch(__PRETTY_FUNCTION__);
  for (int i = 0; i < blocks; ++i) {
    typename Kernel::Shared shared;
    std::memset(static_cast<void*>(&shared), Garbage(), sizeof(shared));
    kernel(IsReversed() ? blocks - 1 - i : i, shared);
  }
  return nullptr;
}

XLA_FFI_Error* Enter(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame);

}  // namespace jk::cuda
