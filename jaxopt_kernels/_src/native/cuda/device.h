// All that the kernels use of CUDA, but for the calls in loading.cu.
//
// A kernel is a struct, which is copied with its launch: nothing is uploaded, so a CUDA graph can
// record it. Its operator()(block, shared) says what one block does. Code outside EachThread is the
// same for all of the block's threads, and only reads. Blocks never communicate within a launch.
//
// Without nvcc, the tests' emulator gives the same names.
#pragma once

#include <cstdint>

#include "../ffi/arrays.h"

namespace jk::cuda {

inline constexpr int kThreads = 256, kWarpSize = 32;
// For a kernel whose threads share nothing.
struct NoSharedMemory {};

}  // namespace jk::cuda

#ifdef __CUDACC__

#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1201
#error "These kernels need CUDA 12.1 or later, for arguments of more than 4 KB."
#endif

#define JK_DEVICE __device__ __forceinline__
#define JK_PRAGMA(text) _Pragma(#text)
#define JK_UNROLL JK_PRAGMA(unroll)
#define JK_UNROLL_BY(count) JK_PRAGMA(unroll count)

namespace jk::cuda {

using Stream = cudaStream_t;
using StreamContext = ffi::PlatformStream<cudaStream_t>;

// Calls work(thread) in each thread. All see what any of them did before, and will see this.
template <typename Work>
JK_DEVICE void EachThread(const Work& work) {
  __syncthreads();
  work(static_cast<int>(threadIdx.x));
  __syncthreads();
}

JK_DEVICE int LaneInWarp() { return threadIdx.x % kWarpSize; }

// The x of another lane. All lanes in the mask must call this with that mask.
template <typename T>
JK_DEVICE T Shuffle(uint32_t mask, T x, int lane) {
  return __shfl_sync(mask, x, lane);
}

// Given an assignment, nvcc 13 splits it into narrower stores.
JK_DEVICE void Store128Bits(void* place, const uint32_t* x) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(place)),
               "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}

// How many of a kernel's blocks a core must hold at once. That limits a thread's registers.
template <typename Kernel, typename = void>
inline constexpr int kBlocksPerCore = 2;
template <typename Kernel>
inline constexpr int kBlocksPerCore<Kernel, std::void_t<decltype(Kernel::kBlocksPerCore)>> =
    Kernel::kBlocksPerCore;

template <typename Kernel>
__global__ void __launch_bounds__(kThreads, kBlocksPerCore<Kernel>)
    RunBlock(const __grid_constant__ Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  kernel(static_cast<int>(blockIdx.x), shared);
}

template <typename Kernel>
const void* EntryOf() {
  return reinterpret_cast<const void*>(RunBlock<Kernel>);
}

// Returns why it could not be queued, or null.
template <typename Kernel>
const char* Enqueue(const void* entry, Stream stream, int blocks, const Kernel& kernel) {
  void* argument = const_cast<Kernel*>(&kernel);
  const cudaError_t code = cudaLaunchKernel(entry, blocks, kThreads, &argument, 0, stream);
  return code == cudaSuccess ? nullptr : cudaGetErrorString(code);
}

inline XLA_FFI_Error* Enter(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  return handler(frame);
}

}  // namespace jk::cuda

#else
#include <emulated_device.h>
#endif
