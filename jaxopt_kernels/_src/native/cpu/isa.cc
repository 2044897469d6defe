#include "isa.h"

extern "C" __attribute__((visibility("default"))) int32_t jk_best_isa() { return jk::BestIsa(); }
