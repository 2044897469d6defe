// A library's kernels by name, which backend/library.py asks for and registers with XLA.
#pragma once

#include <map>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace jk {

inline std::map<std::string, XLA_FFI_Handler*>& Kernels() {
  static std::map<std::string, XLA_FFI_Handler*> kernels;
  return kernels;
}

// Is called while the library loads. The first handler of a name stays.
inline bool Export(const char* name, XLA_FFI_Handler* handler) {
  return Kernels().emplace(name, handler).second;
}

// Exports a function of the platform's Call.
#define JK_EXPORT(name, ...) \
  [[maybe_unused]] const bool name = Export(#name, Call::Handler<__VA_ARGS__>)

// One kernel, from its forms for arithmetic in float and in double.
template <auto in_float, auto in_double, typename Call>
void ByPrecision(Call& call) {
  call.IsDouble() ? in_double(call) : in_float(call);
}

}  // namespace jk

extern "C" __attribute__((used, visibility("default"))) inline void jk_list_kernels(
    void (*take)(const char* name, XLA_FFI_Handler* handler)) {
  for (const auto& [name, handler] : jk::Kernels()) take(name.c_str(), handler);
}
