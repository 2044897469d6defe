// Loads every kernel onto a GPU, before any program can call one.
//
// CUDA would load each at its first launch. That can wait for all work on the GPU, and so hang
// beside a collective. And if it failed there, the step's arrays would already be donated.
#include <string>

#include "loading.h"

namespace jk::cuda {
namespace {

constexpr int kOldestDriver = 12010;  // For arguments of more than 4 KB.

std::string Release(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string LoadOnto(int device) {
  int driver = 0, major = 0, minor = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || !driver) return "there is no NVIDIA driver.";
  if (const int needed = std::max(kOldestDriver, CUDART_VERSION / 1000 * 1000); driver < needed) {
    return "they need a driver for CUDA " + Release(needed) + ", and this one is for " +
           Release(driver) + ". Update it" +
           (driver < kOldestDriver ? "." : ", or reinstall with CUDACXX naming an nvcc as old.");
  }
  const std::string gpu = "GPU " + std::to_string(device);
  cudaError_t code = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (!code) code = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  if (!code && major < 8) {
    return "they need compute capability 8.0, and " + gpu + " has " + std::to_string(major) + "." +
           std::to_string(minor) + ".";
  }
  if (!code) code = cudaSetDevice(device);
  cudaFuncAttributes unused;
  for (const void* entry : Entries()) {
    if (!code) code = cudaFuncGetAttributes(&unused, entry);
  }
  if (!code) return "";
  return gpu + " could not load them: " + cudaGetErrorString(code) +
         ". If they were built for other GPUs, reinstall with CUDAARCHS unset.";
}

}  // namespace
}  // namespace jk::cuda

// Returns why it could not, or an empty string. It makes the device the calling thread's.
extern "C" __attribute__((visibility("default"))) const char* jk_load_kernels(int device) {
  static thread_local std::string reason;
  return (reason = jk::cuda::LoadOnto(device)).c_str();
}
