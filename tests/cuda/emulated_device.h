// Stands in for CUDA in native/cuda/device.h, so that the kernels' own source runs on a CPU.
//
// Blocks run in turn, and so do a block's threads from one barrier to the next. That checks
// indexing, arithmetic and that no order matters. It says nothing of speed, or of nvcc's code.
#pragma once

#include <cstring>

#define JK_DEVICE inline
#define JK_UNROLL
#define JK_UNROLL_BY(count)

namespace jk::cuda {

using Stream = ffi::ThreadPool;
using StreamContext = ffi::ThreadPool;

// While one of these lives, the call's buffers can be reached.
struct OnDevice {
  OnDevice();
  ~OnDevice();
};

// A barrier that only some threads reach would hang a GPU.
struct BetweenBarriers {
  BetweenBarriers();
  ~BetweenBarriers();
};

// Whether blocks and threads run from the last to the first.
bool IsReversed();
// What memory holds before it is written.
inline int Garbage() { return IsReversed() ? 0x55 : 0xFF; }

template <typename Work>
void EachThread(const Work& work) {
  const BetweenBarriers section;
  const bool reversed = IsReversed();
  for (int i = 0; i < kThreads; ++i) work(reversed ? kThreads - 1 - i : i);
}

template <typename Kernel>
const char* Enqueue(Stream, int blocks, const Kernel& kernel) {
  const OnDevice launch;
  for (int i = 0; i < blocks; ++i) {
    typename Kernel::Shared shared;
    std::memset(static_cast<void*>(&shared), Garbage(), sizeof(shared));
    kernel(IsReversed() ? blocks - 1 - i : i, shared);
  }
  return nullptr;
}

XLA_FFI_Error* Enter(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame);

}  // namespace jk::cuda
