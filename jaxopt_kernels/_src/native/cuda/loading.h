// The list of all kernels, for loading.cu.
#pragma once

#include <vector>

#include "device.h"

namespace jk::cuda {

inline std::vector<const void*>& Entries() {
  static std::vector<const void*> entries;
  return entries;
}

// A kernel that is launched anywhere joins the list when the library is opened.
template <typename Kernel>
struct Listed {
  static inline const void* const entry = Entries().emplace_back(EntryOf<Kernel>());
};

}  // namespace jk::cuda
