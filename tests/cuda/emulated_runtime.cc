// The driver and the GPU that loading.cu finds. The tests choose them, through ctypes.
#include <mutex>
#include <set>

#include "cuda/device.h"

extern "C" {
#pragma GCC visibility push(default)
int64_t jk_emulator_driver = 13000, jk_emulator_capability = 90, jk_emulator_lacks_code = 0;
int64_t jk_emulator_loaded_devices = 0;  // A bit for each.
#pragma GCC visibility pop
}

namespace jk::cuda {
namespace {

std::mutex mutex;
std::set<const void*> loaded;
thread_local int current_device = 0;

}  // namespace

cudaError_t cudaDriverGetVersion(int* version) {
  *version = jk_emulator_driver;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const bool is_major = attribute == cudaDevAttrComputeCapabilityMajor;
  *value = is_major ? jk_emulator_capability / 10 : jk_emulator_capability % 10;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* entry) {
  if (jk_emulator_lacks_code) return cudaErrorNoKernelImageForDevice;
  const std::lock_guard lock(mutex);
  loaded.insert(entry), jk_emulator_loaded_devices |= int64_t{1} << current_device;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return "no kernel image"; }

bool IsLoaded(const void* entry) {
  const std::lock_guard lock(mutex);
  return loaded.count(entry);
}

}  // namespace jk::cuda
