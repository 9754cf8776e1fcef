// The order in which the loops take the elements of a pointwise op, and on which threads.
#pragma once

#include "cpu/layout.h"

namespace torch_polar::cpu {

// The least number of elements that torch itself splits among threads.
constexpr int64_t kGrain = at::internal::GRAIN_SIZE;

// Writes the outputs of `job`, on several threads if it is large.
void run_pointwise(const Pointwise& job, const Layout& layout);

}  // namespace torch_polar::cpu
