// Runs each call twice, in opposite orders, on copies of its buffers that only a launch can reach.
//
// So a handler that reads device memory crashes. A race, a read of unwritten memory or a result
// left unwritten makes the two runs differ. A write outside the results changes an operand or a
// gap.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <atomic>
#include <map>
#include <vector>

#include "cuda/device.h"

// For the tests, through ctypes.
extern "C" {
#pragma GCC visibility push(default)
int64_t jk_emulator_shift_elements = 0, jk_emulator_shift_bytes = 0;
std::atomic<int64_t> jk_emulator_launches{0}, jk_emulator_general_launches{0};
#pragma GCC visibility pop
}

namespace jk::cuda {
namespace {

constexpr size_t kGap = 256;
constexpr size_t kMostCopiedBytes = size_t{1} << 28;  // A larger call runs once, where it lies.

size_t BytesOf(const XLA_FFI_Buffer& buffer) {
  size_t bytes = ffi::ByteWidth(static_cast<ffi::DataType>(buffer.dtype));
  for (int64_t i = 0; i < buffer.rank; ++i) bytes *= buffer.dims[i];
  return bytes;
}

struct Region {
  size_t offset, bytes;
  bool is_operand = false, is_result = false, is_scratch = false;
};

// Where each of a call's buffers goes in device memory.
struct Layout {
  // By address and size, as a shard may start where its whole array does.
  std::map<std::pair<void*, size_t>, Region> regions;
  size_t bytes = kGap;

  explicit Layout(const XLA_FFI_CallFrame& frame) {
    for (int64_t i = 0; i < frame.args.size; ++i) {
      if (Region* region = Add(frame.args.args[i])) region->is_operand = true;
    }
    for (int64_t i = 0; i < frame.rets.size; ++i) {
      if (Region* region = Add(frame.rets.rets[i])) {
        region->is_result = true, region->is_scratch = i == frame.rets.size - 1;
      }
    }
  }

  Region* Add(const void* given) {
    const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(given);
    const size_t size = BytesOf(buffer), width = ffi::ByteWidth(ffi::DataType(buffer.dtype));
    if (!size) return nullptr;
    const size_t offset = bytes + jk_emulator_shift_elements * width + jk_emulator_shift_bytes;
    const auto [found, is_new] = regions.try_emplace({buffer.data, size}, Region{offset, size});
    if (is_new) bytes = (offset + size + 2 * kGap - 1) / kGap * kGap;
    return &found->second;
  }
};

class DeviceMemory;
thread_local const DeviceMemory* current = nullptr;
thread_local bool reversed = false;

class DeviceMemory {
 public:
  DeviceMemory(const Layout& layout, bool reverses)
      : layout_(layout),
        reverses_(reverses),
        base_(static_cast<char*>(mmap(nullptr, layout.bytes, PROT_READ | PROT_WRITE,
                                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0))) {}
  ~DeviceMemory() { munmap(base_, layout_.bytes); }

  void Protect(int access) const { mprotect(base_, layout_.bytes, access); }
  const char* At(const Region& region) const { return base_ + region.offset; }

  XLA_FFI_Error* Run(XLA_FFI_Handler* handler, XLA_FFI_CallFrame frame) {
    reversed = reverses_;
    std::memset(base_, garbage_ = Garbage(), layout_.bytes);
    ASAN_POISON_MEMORY_REGION(base_, layout_.bytes);
    for (const auto& [host, region] : layout_.regions) {
      ASAN_UNPOISON_MEMORY_REGION(At(region), region.bytes);
      if (region.is_operand) std::memcpy(base_ + region.offset, host.first, region.bytes);
    }
    std::vector<XLA_FFI_Buffer> buffers(frame.args.size + frame.rets.size);
    std::vector<void*> pointers;
    for (int64_t i = 0; i < frame.args.size + frame.rets.size; ++i) {
      void* given = i < frame.args.size ? frame.args.args[i] : frame.rets.rets[i - frame.args.size];
      XLA_FFI_Buffer& buffer = buffers[i] = *static_cast<XLA_FFI_Buffer*>(given);
      buffer.data = BytesOf(buffer)
                        ? base_ + layout_.regions.at({buffer.data, BytesOf(buffer)}).offset
                        : nullptr;
      pointers.push_back(&buffer);
    }
    frame.args.args = pointers.data(), frame.rets.rets = pointers.data() + frame.args.size;

    current = this, Protect(PROT_NONE);
    XLA_FFI_Error* error = handler(&frame);
    current = nullptr, reversed = false, Protect(PROT_READ);
    ASAN_UNPOISON_MEMORY_REGION(base_, layout_.bytes);
    return error;
  }

  // A call that fails may write only its scratch.
  bool HasStrayWrite(bool failed) const {
    std::vector<char> expected(layout_.bytes, garbage_);
    for (const auto& [host, region] : layout_.regions) {
      const bool is_free = failed ? region.is_scratch : region.is_result;
      if (!is_free && !region.is_operand) continue;
      std::memcpy(&expected[region.offset], is_free ? At(region) : host.first, region.bytes);
    }
    return std::memcmp(base_, expected.data(), layout_.bytes);
  }

 private:
  const Layout& layout_;
  const bool reverses_;
  char* const base_;
  char garbage_ = 0;
};

XLA_FFI_Error* Fault(const XLA_FFI_CallFrame& frame, const char* message) {
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                 XLA_FFI_Error_Code_INTERNAL};
  return frame.api->XLA_FFI_Error_Create(&args);
}

}  // namespace

OnDevice::OnDevice(const char* kernel_name) {
  jk_emulator_launches += !reversed;
  jk_emulator_general_launches += !reversed && std::strstr(kernel_name, "AnyFormats");
  if (current) current->Protect(PROT_READ | PROT_WRITE);
}

OnDevice::~OnDevice() {
  if (current) current->Protect(PROT_NONE);
}

bool IsReversed() { return reversed; }

XLA_FFI_Error* Enter(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return handler(frame);  // XLA asks for the handler's traits.
  const Layout layout(*frame);
  if (layout.bytes > kMostCopiedBytes) return handler(frame);

  DeviceMemory forward(layout, false), backward(layout, true);
  for (DeviceMemory* memory : {&forward, &backward}) {
    XLA_FFI_Error* error = memory->Run(handler, *frame);
    if (memory->HasStrayWrite(error)) return Fault(*frame, "emulator: a stray write");
    if (error) return error;
  }
  for (const auto& [host, region] : layout.regions) {
    if (!region.is_result || region.is_scratch) continue;
    if (std::memcmp(forward.At(region), backward.At(region), region.bytes)) {
      return Fault(*frame, "emulator: a result depends on the order of threads, or on garbage");
    }
    std::memcpy(host.first, forward.At(region), region.bytes);
  }
  return nullptr;
}

}  // namespace jk::cuda
