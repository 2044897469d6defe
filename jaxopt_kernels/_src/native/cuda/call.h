// Every CUDA kernel is a function of one Call. Its Python side is backend/cuda.py.
//
// A call has the operands and results that it has on a CPU, and then
//   Operands: if it has terms with ids, those ids sorted. See listing.h.
//   Results: scratch.
// A handler checks them and queues launches. It reads none of them, allocates no device memory and
// waits for nothing.
#pragma once

#include "../ffi/arguments.h"
#include "../ffi/exports.h"
#include "loading.h"
#include "packs.h"

namespace jk::cuda {

inline constexpr size_t kMostArgumentBytes = 32764;  // Since CUDA 12.1.

class Call : public Arguments {
 public:
  Call(Stream stream, ffi::Dictionary attributes, ffi::RemainingArgs args,
       ffi::RemainingRets results)
      : Arguments(attributes, args, results, Memory::kDevice), stream_(stream) {}

  template <typename T>
  const T* Numbers() const {
    return static_cast<const T*>(numbers_.data);
  }

  // Call it after taking the last other operand or result, in place of Mismatched().
  bool IsReady() {
    scratch_ = Output(ffi::U8);
    return !Mismatched();
  }

  // Take all of it before any launch that writes a result.
  template <typename T>
  T* Scratch(int64_t count) {
    const int64_t begin =
        used_ + -(reinterpret_cast<uintptr_t>(scratch_.data) + used_) % kPackBytes;
    used_ = begin + count * sizeof(T);
    Require(used_ <= scratch_.size, "the scratch is too small");
    if (error().failure()) return nullptr;
    return reinterpret_cast<T*>(static_cast<char*>(scratch_.data) + begin);
  }

  // Does nothing once anything has failed.
  template <typename Kernel>
  void Launch(int blocks, const Kernel& kernel) {
    static_assert(sizeof(Kernel) <= kMostArgumentBytes && std::is_trivially_copyable_v<Kernel>);
    if (!blocks || error().failure() || failure_) return;
    failure_ = Enqueue(Listed<Kernel>::entry, stream_, blocks, kernel);
  }

  template <void (*kernel)(Call&)>
  static XLA_FFI_Error* Handler(XLA_FFI_CallFrame* given) {
    // The trait lets XLA record the launches in its CUDA graphs.
    static auto* handler = ffi::Ffi::Bind()
                               .Ctx<StreamContext>()
                               .Attrs()
                               .RemainingArgs()
                               .RemainingRets()
                               .To(Handle<kernel>, {ffi::Traits::kCmdBufferCompatible})
                               .release();
    return Enter([](XLA_FFI_CallFrame* frame) { return handler->Call(frame); }, given);
  }

 private:
  template <void (*kernel)(Call&)>
  static ffi::Error Handle(Stream stream, ffi::Dictionary attributes, ffi::RemainingArgs args,
                           ffi::RemainingRets results) {
    Call call(stream, attributes, args, results);
    kernel(call);
    if (!call.failure_) return call.error();
    return ffi::Error::Internal(std::string("a CUDA kernel could not be launched: ") +
                                call.failure_ +
                                ". Run `python -m jaxopt_kernels --check`, or use backend='xla'.");
  }

  Stream stream_;
  Floats scratch_;
  int64_t used_ = 0;
  const char* failure_ = nullptr;
};

// The number that x stands in for. See Memory.
template <typename T>
JK_DEVICE T LookUp(T x, const T* numbers) {
  return x < 0 ? numbers[static_cast<int>(-1 - x)] : x;
}

// The same for each member of a struct of numbers.
template <typename Struct, typename T>
JK_DEVICE Struct LookUpAll(Struct result, const T* numbers) {
  T values[sizeof(Struct) / sizeof(T)];
  std::memcpy(values, &result, sizeof(values));
  JK_UNROLL
  for (T& x : values) x = LookUp(x, numbers);
  std::memcpy(static_cast<void*>(&result), values, sizeof(values));
  return result;
}

}  // namespace jk::cuda
