// Every CPU kernel is a function of one Call.
#pragma once

#include <new>

#include "../ffi/arguments.h"
#include "../ffi/exports.h"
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

  template <void (*kernel)(Call&)>
  static XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
    static auto* handler = ffi::Ffi::Bind()
                               .Ctx<ffi::ThreadPool>()
                               .Attrs()
                               .RemainingArgs()
                               .RemainingRets()
                               .To(Handle<kernel>)
                               .release();
    return handler->Call(frame);
  }

  template <void (*kernel)(Call&)>
  static ffi::Error Handle(ffi::ThreadPool pool, ffi::Dictionary attributes,
                           ffi::RemainingArgs args, ffi::RemainingRets results) {
    Call call{{attributes, args, results}, pool};
    try {
      kernel(call);
    } catch (const std::bad_alloc&) {
      return ffi::Error(ffi::ErrorCode::kResourceExhausted, "out of memory");
    }
    return call.error();
  }
};

}  // namespace jk
