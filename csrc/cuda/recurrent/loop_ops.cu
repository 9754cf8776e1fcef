// The op `time_loop` and its backward on a GPU. This file lays out a block's memory and takes the
// matrix products that span all of time. loop_kernels.cu has the loop itself.
#include <ATen/Context.h>
#include <ATen/ceil_div.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/real.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/DeviceGuard.h>

#include "cuda/launch.cuh"
#include "cuda/recurrent/loop_plan.h"
#include "loop_arguments.h"

namespace torch_polar::cuda {
namespace {

using at::Tensor;

// A row has one block, and so one multiprocessor. Beyond these sizes the op's twin takes over,
// which needs many launches for a step but gives each the whole device.
constexpr int64_t kMostUnits = 1 << 14;
constexpr int64_t kMostTerms = 1 << 18;  // In a dense W, or in one pass of a Fourier transform.

constexpr int64_t kMostBlocks = 2048;          // Several for each multiprocessor of any GPU.
constexpr int64_t kMostWorkspace = 512 << 20;  // Bytes. Fewer blocks run if they would need more.
constexpr int64_t kMostOwnConstants = 512 << 10;  // Bytes. Blocks have one copy of more than this.

// Both settings belong to this thread alone, so the user's own products keep theirs.
struct FullPrecision {
  at::NoTF32Guard no_tf32;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

Tensor matmul(const Tensor& a, const Tensor& b) {
  const FullPrecision full_precision;
  return a.matmul(b);
}

// a^T b over the times and rows of each group, for tensors that are laid out like the states.
// A matrix product keeps one running sum, so each takes only a short run of the terms.
Tensor summed_products(const Tensor& a, const Tensor& b, int64_t groups) {
  const auto by_group = [&](const Tensor& x) {
    if (groups == 1) return x.flatten(0, -2).unsqueeze(0);
    return x.unflatten(1, {groups, x.size(1) / groups}).transpose(0, 1).flatten(1, 2);
  };
  const Tensor left = by_group(a), right = by_group(b);
  // Runs are longer for a large result, so that their products take less memory than the operands.
  const int64_t run = std::max<int64_t>(256, 4 * std::min(a.size(-1), b.size(-1)));
  const int64_t runs = left.size(1) / run, whole = runs * run;
  const Tensor rest = matmul(left.slice(1, whole).mT(), right.slice(1, whole));
  if (runs == 0) return rest;
  const auto in_runs = [&](const Tensor& x) {
    return x.slice(1, 0, whole).unflatten(1, {runs, run});
  };
  return matmul(in_runs(left).mT(), in_runs(right)).sum(1).add_(rest);
}

// The drives of all steps, in new memory, which the kernel may overwrite.
Tensor project(const Tensor& input, const Tensor& weight) {
  const Tensor parts = matmul(input.flatten(0, -2), weight.flatten(1));
  at::DimVector sizes(input.sizes());
  sizes.back() = weight.size(1), sizes.push_back(2);
  return at::view_as_complex(parts.view(sizes));
}

FourierPasses passes_of(int units) {
  FourierPasses passes{};
  int done = 1;
  const auto take_all = [&](int radix) {
    for (; units / done % radix == 0; done *= radix) {
      TORCH_INTERNAL_ASSERT(passes.size < kMostPasses);
      passes.items[passes.size++] = {radix, units / radix, units / done / radix, done,
                                     done * radix};
    }
  };
  take_all(4);
  for (int prime = 2; done < units; ++prime) take_all(prime);
  return passes;
}

bool is_fourier(const Factor& factor) {
  return factor.kind == Factor::kFourier || factor.kind == Factor::kInverseFourier;
}

bool suits_a_block(const Model& model, at::TensorList parameters) {
  if (model.units > kMostUnits) return false;
  const FourierPasses passes = passes_of(model.units);
  const int64_t largest_radix = passes.size > 0 ? passes.items[passes.size - 1].radix : 1;
  for (const Factor& factor : model.factors) {
    if (factor.kind == Factor::kDense && model.units * model.units > kMostTerms) return false;
    if (is_fourier(factor) && model.units * largest_radix > kMostTerms) return false;
  }
  // A block finds its arrays, constants and sums with 32 bits.
  int64_t numbers = std::ssize(model.factors) * model.units;
  for (const Tensor& parameter : parameters) numbers += parameter.numel();
  return numbers < 1 << 30;
}

// Runs the kernel that the op has on devices with none of their own.
c10::Stack call_twin(const char* name, c10::Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxedForDispatchKey(
      c10::DispatchKey::CompositeExplicitAutograd, stack);
  return stack;
}

template <class... Formulas>
int constants_of(int index, std::tuple<Formulas...>) {
  return std::array{Formulas::kConstants...}[index];
}

// One call of either op: its Plan, and the memory that the Plan points to. The caching allocator
// hands that memory out again only to later work on the same stream, so it may go when this does.
class Call {
 public:
  Call(Arguments& arguments, int64_t groups) : arguments_(arguments) {
    const Model& model = arguments.model;
    plan.units = model.units, plan.activation = model.activation, plan.bias = model.bias;
    plan.in_double = model.in_double, plan.is_complex = model.is_complex;
    plan.groups = groups, plan.group_rows = arguments.initial.size(0) / groups;
    plan.passes = passes_of(model.units), plan.sums_size = model.units;
    plan.initial = rows_of(arguments.initial, /*has_time=*/false);
    plan.gate = rows_of(arguments.gate);
    std::vector<Steps> stretches;
    for (const Stretch& stretch : arguments.stretches) {
      const int64_t stride = arguments.is_packed ? stretch.rows : 1;
      const int64_t last = stretch.first + (stretch.steps - 1) * stride;
      stretches.push_back(arguments.reverse
                              ? Steps{stretch.steps, stretch.rows, last, -stride}
                              : Steps{stretch.steps, stretch.rows, stretch.first, stride});
    }
    fill(plan.stretches, stretches);
  }

  Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType dtype) const {
    return at::empty(sizes, arguments_.initial.options().dtype(dtype));
  }
  Tensor like_states() const { return new_tensor(arguments_.sizes, arguments_.dtype); }

  // The tensor is laid out like the states, or like the initial state, or is undefined.
  Rows rows_of(const Tensor& tensor, bool has_time = true) const {
    if (!tensor.defined()) return {};
    const auto stride = [&](int dim) { return tensor.stride(dim) * tensor.element_size(); };
    return {const_cast<void*>(tensor.const_data_ptr()), has_time ? stride(0) : 0, stride(-2),
            stride(-1), tensor.is_complex()};
  }

  // `gradients` is as Stage::gradients. A stage that changes nothing is left out.
  void add_stage(const Factor& factor, at::TensorList parameters,
                 std::array<Tensor, 2> gradients = {}) {
    const bool is_mesh = factor.kind == Factor::kRotations || factor.kind == Factor::kButterfly;
    if (is_mesh ? factor.layers == 0 : is_fourier(factor) && plan.units == 1) return;
    Stage stage{factor.kind,
                factor.formula,
                static_cast<int>(factor.layers),
                factor.is_complex,
                /*prepares=*/false,
                plan.units,
                constants_size_,
                static_cast<int>(plan.sums_size),
                {factor.parameters[0], factor.parameters[1]},
                {}};
    for (int k = 0; k < 2; ++k) {
      if (gradients[k].defined()) stage.gradients[k] = gradients[k].mutable_data_ptr();
    }
    if (is_mesh || factor.kind == Factor::kUnitwise) {
      if (is_mesh) stage.count = parameters[factor.first_parameter].numel();
      constants_size_ += stage.count * (is_mesh ? math::Rotation::kConstants
                                                : constants_of(factor.formula, math::UnitStages{}));
      plan.sums_size += stage.count, stage.prepares = true;
    } else if (is_fourier(factor)) {
      if (!roots_)
        roots_ = constants_size_, constants_size_ += plan.units + 1, stage.prepares = true;
      stage.constants = *roots_;
    } else if (factor.kind == Factor::kDense) {
      const Tensor& matrix = parameters[factor.first_parameter];
      if (arguments_.model.is_backward) stage.parameters[0] = arguments_.keep(matrix);
      if (!arguments_.model.is_backward || !plan.products.data) {
        stage.parameters[1] = arguments_.keep(matrix.t());
      }
    }
    stages_.push_back(stage);
  }

  void forward() {
    const Grid grid = lay_out(kWorkArrays, /*sums=*/0);
    launch_forward(plan, grid);
  }

  void backward(bool wants_sums) {
    const Grid grid = lay_out(kWorkArrays + stages_.size(), plan.sums_size);
    Tensor totals = new_tensor({plan.groups, plan.shares, plan.sums_size, 2}, arguments_.real);
    plan.totals = totals.mutable_data_ptr();
    launch_backward(plan, grid);
    if (!wants_sums) return;
    if (plan.shares > 1) totals = totals.sum(1);
    plan.totals = totals.mutable_data_ptr();
    launch_finish(plan, grid.threads);
  }

  Plan plan{};

 private:
  void* new_memory(int64_t bytes) {
    return memory_.emplace_back(new_tensor({bytes}, at::kByte)).mutable_data_ptr();
  }

  template <class Item, int kShort>
  void fill(Table<Item, kShort>& table, const std::vector<Item>& items) {
    table.size = items.size();
    if (table.size <= kShort) return void(std::copy(items.begin(), items.end(), table.items));
    void* memory = new_memory(items.size() * sizeof(Item));
    upload(items.data(), items.size() * sizeof(Item), memory);
    table.uploaded = static_cast<const Item*>(memory);
  }

  // Each region goes in shared memory if there is still room, and otherwise in global memory.
  Grid lay_out(int64_t arrays, int64_t sums) {
    fill(plan.stages, stages_);
    const int64_t number = 2 * c10::elementSize(arguments_.real), room = shared_limit() / number;
    plan.has_common_constants = constants_size_ * number > kMostOwnConstants;
    if (plan.has_common_constants) plan.constants = {new_memory(constants_size_ * number), 0};
    std::vector<std::pair<Region*, int64_t>> regions{{&plan.arrays, arrays * plan.units}};
    if (!plan.has_common_constants) regions.emplace_back(&plan.constants, constants_size_);
    regions.emplace_back(&plan.sums, sums);

    // The number of blocks decides the order of a sum, so it does not depend on the room.
    int64_t each = sums;  // For the block's row of `totals`.
    for (const auto& [region, size] : regions) each += size;
    const int64_t most_blocks = std::min(kMostBlocks, kMostWorkspace / (each * number));
    plan.shares = std::clamp<int64_t>(most_blocks / plan.groups, 1, plan.group_rows);
    const int64_t blocks = plan.groups * plan.shares;

    int64_t shared = kScratch;
    for (const auto& [region, size] : regions) {
      const bool fits = shared + size <= room;
      *region = fits ? Region{nullptr, shared} : Region{new_memory(blocks * size * number), size};
      shared += fits ? size : 0;
    }
    const int threads = std::min(at::round_up(plan.units, kWarpSize), most_threads(plan.in_double));
    return {blocks, threads, shared * number};
  }

  Arguments& arguments_;
  std::vector<Stage> stages_;
  int constants_size_ = 0;
  std::optional<int> roots_;  // Where the constants of the Fourier transforms start.
  c10::SmallVector<Tensor, 6> memory_;
};

template <bool kKeepsProducts>
auto time_loop(std::string_view stages, at::TensorList parameters, const OptionalTensor& input,
               const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& gate,
               const Tensor& initial, const OptionalTensor& batch_sizes,
               std::string_view activation, bool reverse) {
  const c10::DeviceGuard guard(initial.device());
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  Arguments arguments(stages, parameters, input, weight, bias, gate, initial, batch_sizes,
                      activation, reverse);
  Tensor states, last, products;
  if (suits_a_block(arguments.model, parameters)) {
    Call call(arguments, /*groups=*/1);
    states = weight ? project(*input, *weight) : call.like_states();
    last = call.new_tensor(initial.sizes(), arguments.dtype);
    if (kKeepsProducts) products = call.like_states();
    Plan& plan = call.plan;
    plan.drives = call.rows_of(weight ? states : arguments.input);
    plan.states = call.rows_of(states), plan.products = call.rows_of(products);
    plan.last = call.rows_of(last, /*has_time=*/false);
    for (const Factor& factor : arguments.model.factors) call.add_stage(factor, parameters);
    if (states.numel() > 0) call.forward();
  } else {
    const c10::Stack results = call_twin(
        kKeepsProducts ? "torch_polar::time_loop_keeping" : "torch_polar::time_loop",
        {stages, parameters, input, weight, bias, gate, initial, batch_sizes, activation, reverse});
    states = results[0].toTensor(), last = results[1].toTensor();
    if (kKeepsProducts) products = results[2].toTensor();
  }
  if constexpr (kKeepsProducts) {
    return std::tuple(states, last, products);
  } else {
    return std::tuple(states, last);
  }
}

std::vector<Tensor> time_loop_backward(
    const OptionalTensor& grad_states, const OptionalTensor& grad_last, const Tensor& states,
    std::string_view stages, at::TensorList parameters, const OptionalTensor& input,
    const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& gate,
    const Tensor& initial, const OptionalTensor& batch_sizes, std::string_view activation,
    bool reverse, const c10::List<bool>& wanted, int64_t groups, const OptionalTensor& products) {
  const c10::DeviceGuard guard(initial.device());
  Arguments arguments(stages, parameters, input, weight, bias, gate, initial, batch_sizes,
                      activation, reverse);
  arguments.check_backward(grad_states, grad_last, states, groups, products);
  const std::vector<Tensor> tensors = arguments.differentiable(parameters, weight, bias, wanted);
  if (!suits_a_block(arguments.model, parameters)) {
    return call_twin("torch_polar::time_loop_backward",
                     {grad_states, grad_last, states, stages, parameters, input, weight, bias, gate,
                      initial, batch_sizes, activation, reverse, wanted, groups, products})[0]
        .toTensorVector();
  }
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const size_t of_input = parameters.size(), of_weight = of_input + 1, of_bias = of_input + 2,
               of_gate = of_input + 3, of_initial = of_input + 4;
  arguments.model.is_backward = true;
  Call call(arguments, groups);
  Plan& plan = call.plan;

  // The kernels write those gradients that are no matrix products.
  std::vector<Tensor> gradients(tensors.size());
  const auto allocate = [&](size_t k, bool for_each_group) {
    if (!wanted[k]) return Tensor();
    at::DimVector sizes(tensors[k].sizes());
    if (for_each_group) sizes.insert(sizes.begin(), groups);
    gradients[k] = call.new_tensor(sizes, tensors[k].scalar_type());
    return states.numel() > 0 ? gradients[k] : gradients[k].zero_();
  };
  const Tensor drives = weight ? project(*input, *weight) : arguments.input;
  plan.drives = call.rows_of(drives), plan.states = call.rows_of(states);
  // With a gate, W may have to be applied again, to a state that is cleared of NaN.
  if (products && !gate) plan.products = call.rows_of(*products);
  plan.grad_states = call.rows_of(grad_states.value_or(Tensor()));
  plan.grad_last = call.rows_of(grad_last.value_or(Tensor()), /*has_time=*/false);
  plan.grad_drives = call.rows_of(weight ? drives : allocate(of_input, false));
  plan.grad_gate = call.rows_of(allocate(of_gate, false));
  plan.grad_initial = call.rows_of(allocate(of_initial, false), /*has_time=*/false);
  bool wants_sums = wanted[of_bias];
  if (wanted[of_bias]) plan.grad_bias = allocate(of_bias, true).mutable_data_ptr();

  std::vector<std::pair<size_t, std::array<Tensor, 2>>> records;  // Of each dense W that is wanted.
  for (const Factor& factor : arguments.model.factors) {
    const size_t k = factor.first_parameter;
    std::array<Tensor, 2> targets;
    if (factor.kind == Factor::kDense && wanted[k]) {
      records.emplace_back(k, targets = {call.like_states(), call.like_states()});
      plan.record = call.rows_of(targets[0]);
    } else if (factor.kind == Factor::kUnitwise) {
      targets[0] = allocate(k, true), wants_sums |= wanted[k];
    } else if (factor.kind == Factor::kRotations || factor.kind == Factor::kButterfly) {
      targets = {allocate(k, true), allocate(k + 1, true)},
      wants_sums |= wanted[k] || wanted[k + 1];
    }
    call.add_stage(factor, parameters, targets);
  }
  if (states.numel() > 0) call.backward(wants_sums);

  for (const auto& [k, record] : records) {
    const Tensor sum = summed_products(record[1], record[0], groups);
    gradients[k] = tensors[k].is_complex() ? sum : at::real(sum).contiguous();
  }
  if (weight) {
    const Tensor of_parts = at::view_as_real(drives).flatten(-2);
    if (wanted[of_input]) gradients[of_input] = matmul(of_parts, weight->flatten(1).t());
    if (wanted[of_weight]) {
      gradients[of_weight] =
          summed_products(*input, of_parts, groups).unflatten(-1, {plan.units, 2});
    }
  }
  std::erase_if(gradients, [](const Tensor& gradient) { return !gradient.defined(); });
  return gradients;
}

POLAR_CUDA_KERNELS(library) {
  library.impl("time_loop", time_loop<false>);
  library.impl("time_loop_keeping", time_loop<true>);
  library.impl("time_loop_backward", time_loop_backward);
  library.impl("full_matmul", matmul);
}

}  // namespace
}  // namespace torch_polar::cuda
