// prod and cumprod. Each thread multiplies one run of a line. The products of the runs form shorter
// lines, which are treated in the same way. The order of the factors depends on sizes and strides
// alone, so results repeat.
#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <ATen/cuda/detail/OffsetCalculator.cuh>

#include "cuda/elements.h"
#include "cuda/launch.cuh"
#include "math/product.h"
#include "ops.h"

namespace torch_polar::cuda {
namespace {

using Product = math::Product<double>;

constexpr int64_t kShortRun = 16;
constexpr int64_t kWarp = 32;
constexpr int64_t kEnoughThreads = 1 << 18;  // To fill the largest GPUs.

// The two planes of the output, then those of the input.
struct Planes {
  using Starts = std::array<int64_t, 4>;

  OffsetCalculator<4, int64_t> starts;
  std::array<char*, 4> data;
  std::array<int64_t, 4> steps;
  c10::ScalarType output_type, input_type;

  POLAR_INLINE char* at(int plane, const Starts& start, int64_t i) const {
    return data[plane] + start[plane] + i * steps[plane];
  }
  POLAR_INLINE math::Polar<double> read(const Starts& start, int64_t i) const {
    return {fetch<double>(at(2, start, i), input_type), fetch<double>(at(3, start, i), input_type)};
  }
  POLAR_INLINE void write(const Starts& start, int64_t i, math::Polar<double> z) const {
    put(z.magnitude, at(0, start, i), output_type);
    put(z.phase, at(1, start, i), output_type);
  }
};

// One pass over `lines` lines of `length` factors, with `runs` threads for each.
struct Pass {
  Planes planes;
  int64_t lines, length;
  bool cumulative;
  bool along;  // Whether neighbouring threads share a line, as neighbours in memory do.
  Product* factors = nullptr;  // Null for the input planes.
  int64_t runs = 1;

  // Where item i of a line stands in an array with `items` for each line.
  POLAR_INLINE int64_t index(int64_t line, int64_t i, int64_t items) const {
    return along ? line * items + i : i * lines + line;
  }

  struct Run {
    int64_t line, number, begin, end, step;
    Planes::Starts start;
  };

  // Where order is free, the runs of a line interleave, so that a warp reads consecutive memory.
  POLAR_INLINE Run run_of(int64_t thread) const {
    const int64_t line = along ? thread / runs : thread % lines;
    const int64_t number = along ? thread % runs : thread / lines;
    const Planes::Starts start = planes.starts.get(line);
    if (!cumulative) return {line, number, number, length, runs, start};
    const int64_t size = (length + runs - 1) / runs, begin = number * size;
    return {line, number, begin, std::min(length, begin + size), 1, start};
  }

  POLAR_INLINE void multiply(Product& product, const Run& run, int64_t i) const {
    if (factors) return product.times(factors[index(run.line, i, length)]);
    product.times(planes.read(run.start, i));
    product.settle();
  }
};

// Stores the product of each run in `totals` or, if that is null, in the output.
struct Reduce : Pass {
  Product* totals;

  POLAR_INLINE void operator()(int64_t thread) const {
    const Run run = run_of(thread);
    Product product;
    for (int64_t i = run.begin; i < run.end; i += run.step) multiply(product, run, i);
    if (totals) {
      totals[thread] = product;
    } else {
      planes.write(run.start, 0, product.value());
    }
  }
};

// Stores running products over `factors` or, if that is null, in the output. `totals` holds the
// running products of whole runs.
struct Scan : Pass {
  const Product* totals;

  POLAR_INLINE void operator()(int64_t thread) const {
    const Run run = run_of(thread);
    Product product;
    if (run.number > 0) product = totals[index(run.line, run.number - 1, runs)];
    for (int64_t i = run.begin; i < run.end; ++i) {
      multiply(product, run, i);
      if (factors) {
        factors[index(run.line, i, length)] = product;
      } else {
        planes.write(run.start, i, product.value());
      }
    }
  }
};

int64_t count_runs(const Pass& pass) {
  const int64_t most = at::ceil_div(pass.length, kShortRun);
  // These runs cannot interleave. Short ones at least keep a warp within a few cache lines.
  if (pass.along && pass.cumulative) return most;
  const int64_t least = pass.along ? kWarp : 1;
  return std::min(most, std::max(least, at::ceil_div(kEnoughThreads, pass.lines)));
}

void multiply_lines(Pass pass, const at::TensorOptions& options) {
  pass.runs = count_runs(pass);
  const int64_t threads = pass.lines * pass.runs;
  at::Tensor workspace;
  Product* totals = nullptr;
  if (pass.runs > 1) {
    workspace = at::empty({threads, sizeof(Product)}, options.dtype(at::kByte));
    totals = static_cast<Product*>(workspace.mutable_data_ptr());
    launch(threads, Reduce{pass, totals});
    multiply_lines({pass.planes, pass.lines, pass.runs, pass.cumulative, pass.along, totals},
                   options);
  }
  if (pass.cumulative) {
    launch(threads, Scan{pass, totals});
  } else if (pass.runs == 1) {
    launch(threads, Reduce{pass, nullptr});
  }
}

template <bool kCumulative>
std::tuple<at::Tensor, at::Tensor> product(const at::Tensor& magnitude, const at::Tensor& phase,
                                           int64_t dim, at::ScalarType dtype) {
  const c10::DeviceGuard guard(magnitude.device());
  const Lines lines = product_lines(magnitude, phase, dim, dtype, kCumulative);
  const at::TensorIterator& starts = lines.starts;
  if (lines.length == 0 || starts.numel() == 0) return {lines.magnitude, lines.phase};
  std::array<char*, 4> data;
  std::array<const int64_t*, 4> strides;
  for (int k = 0; k < 4; ++k) {
    data[k] = static_cast<char*>(starts.data_ptr(k));
    strides[k] = starts.strides(k).data();
  }
  const Planes planes{{starts.ndim(), starts.shape().data(), strides.data()},
                      data,
                      lines.steps,
                      dtype,
                      magnitude.scalar_type()};
  const bool along = starts.numel() == 1 || lines.steps[2] < strides[2][0];
  multiply_lines({planes, starts.numel(), lines.length, kCumulative, along}, magnitude.options());
  return {lines.magnitude, lines.phase};
}

POLAR_CUDA_KERNELS(library) {
  library.impl("prod", TORCH_FN(product<false>));
  library.impl("cumprod", TORCH_FN(product<true>));
}

}  // namespace
}  // namespace torch_polar::cuda
