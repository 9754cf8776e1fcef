// What the host (loop_ops.cu) tells the kernels of the time loop (loop_kernels.cu).
//
// Offsets and sizes within a block's memory count complex numbers, in the precision of the states.
#pragma once

#include <ATen/cuda/detail/IntegerDivider.cuh>

#include "cuda/grid.h"
#include "loop_model.h"
#include "math/lanes.h"

namespace torch_polar::cuda {

// A list that travels among a kernel's arguments if it is short. A longer one is put in device
// memory by `upload`.
template <class Item, int kShort>
struct Table {
  int size;
  const Item* uploaded;
  Item items[kShort];

  POLAR_INLINE Item operator[](int i) const { return uploaded ? uploaded[i] : items[i]; }
};

// Copies host memory to the device, as the arguments of kernels. Unlike cudaMemcpy, that does not
// wait for the device, and a CUDA graph captures the bytes themselves.
void upload(const void* from, int64_t bytes, void* to);

// A Factor, with its place in a block's memory.
struct Stage {
  Factor::Kind kind;
  int formula, layers;
  bool is_complex;
  bool prepares;  // Whether it fills its constants. Fourier transforms share the first one's.
  int count;      // Of its units, or of the pairs in all its layers.
  int constants, sums;
  const void* parameters[2];  // kDense has W, then W transposed.
  // Where backward leaves the gradients of `parameters`, or null. For kDense it leaves the two
  // factors of that gradient, laid out like the states: conj(x), and the gradient of W x.
  void* gradients[2];
};

// A Stretch. Step i of it is at time `first + i * stride`, as Rows counts time.
struct Steps {
  int64_t count, rows, first, stride;
};

// A tensor with a state for each time and row, or none if `data` is null. Strides count bytes.
// In a packed tensor, a time is the index of its row 0, and `time` and `row` are the same stride.
struct Rows {
  void* data;
  int64_t time, row, unit;
  bool is_complex;
};

// Memory that each block has: `offset` into its shared memory, or else `offset` apart in `global`.
struct Region {
  void* global;
  int64_t offset;
};

inline constexpr int kMostWarps = 16;
inline constexpr int kScratch = 2 * kMostWarps;  // The start of shared memory, for Units::sum.
inline constexpr int kWorkArrays = 3;
inline constexpr int kMostPasses = 9;  // Of a Fourier transform of up to 2^14 units: 2 * 3^8.

// The most threads in a block. A thread needs twice the registers for double precision.
constexpr int most_threads(bool in_double) {
  return kMostWarps * kWarpSize / (in_double ? 2 : 1);
}

// A pass of a Fourier transform joins `radix` transforms of length `done`, which lie `apart`, into
// one of `length`. Its roots of unity are every `gap`th of the N. The host has done the divisions,
// each of which would take a GPU as long as the pass's own arithmetic.
struct FourierPass {
  int radix, apart, gap;
  at::cuda::detail::IntDivider<uint32_t> done, length;
};

// The radices are each factor 4 of the size, and then primes in ascending order.
struct FourierPasses {
  int size;
  FourierPass items[kMostPasses];
};

// One call of the time loop. Each group of rows is shared out among `shares` blocks.
struct Plan {
  int units, activation;
  bool in_double, is_complex;
  int64_t groups, group_rows, shares;
  Table<Stage, 24> stages;
  Table<Steps, 48> stretches;  // In the order that the recurrence takes them.
  FourierPasses passes;
  const void* bias;

  // Arrays of `units` numbers. Forward has kWorkArrays, and backward one more for each stage.
  Region arrays;
  Region constants;
  bool has_common_constants;  // All blocks read one copy, which a launch of its own prepares.

  Rows initial, drives, gate;
  Rows states, last, products;  // Forward writes these. Backward reads `states` and `products`.

  // The rest is for backward. `grad_drives` may be the same memory as `drives`, as `states` may be
  // in forward.
  Rows grad_states, grad_last, grad_drives, grad_gate, grad_initial;
  int64_t sums_size;  // The bias has the first `units` of the sums, and the stages the rest.
  Region sums;
  void* totals;  // (blocks, sums_size). See Note [Long sums in single precision].
  void* grad_bias;
  Rows record;  // The layout of what kDense leaves in Stage::gradients.
};

// Each queues its kernel on the current stream.
void launch_forward(const Plan& plan, const Grid& grid);
void launch_backward(const Plan& plan, const Grid& grid);
// Turns `totals`, which by now has one row for each group, into the gradients.
void launch_finish(const Plan& plan, int threads);

}  // namespace torch_polar::cuda
