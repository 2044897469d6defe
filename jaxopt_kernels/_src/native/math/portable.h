// The arithmetic in this folder is compiled for CPUs and for GPUs.
#pragma once

#ifdef __CUDACC__
#define JK_PORTABLE __host__ __device__ __forceinline__
#else
#define JK_PORTABLE inline
#endif
