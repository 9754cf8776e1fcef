// The CPU kernels, for callers that bypass the dispatcher.
#pragma once

#include "ops.h"

namespace torch_polar::cpu {

// As a PointwiseKernel. Bit k of `negated` toggles the conj or neg bit of input k. Given `into`,
// which must have the result's size and overlap no input in part, writes there.
Outputs pointwise(Op op, at::TensorList inputs, at::ScalarType dtype, unsigned negated = 0,
                  const Outputs& into = {});

}  // namespace torch_polar::cpu
