// Exports a CPU kernel to XLA. Every kernel is a function of one Call.
#pragma once

#include <new>

#include "../ffi/arguments.h"
#include "isa.h"
#include "parallel.h"

namespace jk {

struct Call : Arguments {
  ffi::ThreadPool& pool;
  int32_t max_isa = Option("max_isa");

  // Calls work(i) for each of `count` tasks that cover `elements`, vectorised and in parallel.
  template <typename Work>
  void Run(size_t count, int64_t elements, const Work& work) {
    ForEachTask(pool, count, elements, [&](size_t i) { RunVectorised(max_isa, [&] { work(i); }); });
  }
};

template <void (*kernel)(Call&)>
ffi::Error Handle(ffi::ThreadPool pool, ffi::Dictionary attributes, ffi::RemainingArgs args,
                  ffi::RemainingRets results) {
  Call call{{attributes, args, results}, pool};
  try {
    kernel(call);
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "out of memory");
  }
  return call.error();
}

}  // namespace jk

#define JK_EXPORT(symbol, kernel)                                          \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* symbol( \
      XLA_FFI_CallFrame* frame);                                           \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                           \
      symbol, jk::Handle<kernel>,                                          \
      xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().Attrs().RemainingArgs().RemainingRets())
