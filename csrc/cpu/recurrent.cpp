// The recurrent ops: the linear scan, and h' = modrelu(W h + V x, bias) over a whole sequence.
//
// The latter cuts time into chunks that fit the cache. In each, one matrix product gives the drives
// V x, and then the threads share out the batch. Backward finds the drives again.
#include "cpu/recurrent.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/mm.h>

#include <chrono>
#include <cstring>

#include "cpu/memory.h"
#include "interrupt.h"
#include "scan.h"

namespace torch_polar::cpu {
namespace {

using at::Tensor;

void check(const char* name, const Tensor& tensor, at::IntArrayRef sizes, at::ScalarType dtype) {
  check_tensor("recurrence", tensor, c10::isComplexType(dtype));
  TORCH_CHECK(tensor.is_cpu() && tensor.sizes() == sizes && tensor.scalar_type() == dtype,
              "torch_polar::recurrence: expected ", name, " to be a CPU tensor of ", dtype, sizes,
              ", but got ", tensor.toString(), tensor.sizes());
}

void check_permutation(const int64_t* permutation, int64_t size) {
  std::vector<bool> seen(size);
  for (int64_t i = 0; i < size; ++i) {
    const int64_t unit = permutation[i];
    TORCH_CHECK(0 <= unit && unit < size && !seen[unit], "the permutation must hold each of 0 to ",
                size - 1, " once, but has ", unit, " at index ", i);
    seen[unit] = true;
  }
}

int64_t count_layers(int64_t rotations, int64_t hidden) {
  int64_t layers = 0, left = rotations;
  while (left > 0 && hidden > 1) left -= rotations_in_layer(layers++, hidden);
  TORCH_CHECK(left == 0, rotations, " rotations do not make whole layers of ", hidden, " units");
  return layers;
}

Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType dtype) {
  const Tensor tensor = at::detail::empty_cpu(sizes, dtype);
  advise_huge_pages(tensor.mutable_data_ptr(), tensor.nbytes());
  return tensor;
}

// The checked arguments of either op.
class Sequence {
 public:
  Sequence(std::string_view transition, at::TensorList given_parameters, const Tensor& given_weight,
           const Tensor& given_bias, const Tensor& input, const Tensor& given_initial,
           const std::optional<Tensor>& batch_sizes)
      : real(input.scalar_type()), is_packed_(batch_sizes.has_value()) {
    TORCH_CHECK((real == at::kFloat || real == at::kDouble) &&
                    input.dim() == (is_packed_ ? 2 : 3) && given_initial.dim() == 2,
                "torch_polar::recurrence: expected a float32 or float64 input that is 3-d, or 2-d "
                "and packed, and a 2-d initial state, but got ",
                input.toString(), input.sizes(), " and ", given_initial.sizes());
    complex = c10::toComplexType(real);
    const int64_t batch = given_initial.size(0), n = job.hidden = given_initial.size(1);
    // The loops index a state with 32 bits.
    TORCH_CHECK(0 < n && n <= 1 << 27, "torch_polar::recurrence: cannot run ", n, " hidden units");
    find_starts(input, batch, batch_sizes);
    check("input", input, sizes(input.size(-1)), real);
    check("initial", given_initial, {batch, n}, complex);
    check("weight", given_weight, {input.size(-1), n, 2}, real);
    check("bias", given_bias, {n}, real);
    initial = given_initial.contiguous();
    weight = given_weight.flatten(1);
    bias = given_bias.contiguous();
    drives = new_tensor({0}, real);
    job.in_double = real == at::kDouble;
    job.bias = bias.const_data_ptr();
    describe_transition(transition, given_parameters);
  }

  int64_t length() const { return starts.size() - 1; }
  int64_t batch_at(int64_t time) const {
    return time < length() ? starts[time + 1] - starts[time] : 0;
  }

  // Of a tensor with `width` numbers for each time and row.
  at::DimVector sizes(int64_t width) const {
    if (is_packed_) return {starts.back(), width};
    return {length(), batch_at(0), width};
  }

  struct Chunk {
    int64_t begin, end;  // Times.
  };

  // The part of such a tensor that falls in a chunk, as a contiguous matrix.
  Tensor rows(const Tensor& tensor, Chunk chunk) const {
    if (is_packed_) return tensor.slice(0, starts[chunk.begin], starts[chunk.end]).contiguous();
    return tensor.slice(0, chunk.begin, chunk.end).contiguous().flatten(0, 1);
  }

  template <class Visit>
  void for_each_chunk(bool reversed, Visit visit) const {
    using Clock = std::chrono::steady_clock;
    std::vector<Chunk> chunks;
    for (int64_t begin = 0, end = 0; begin < length(); begin = end) {
      while (end < length() && starts[end] - starts[begin] < rows_per_chunk()) ++end;
      if (starts[end] > starts[begin]) chunks.push_back({begin, end});
    }
    if (reversed) std::reverse(chunks.begin(), chunks.end());
    auto last_check = Clock::now();
    for (const Chunk chunk : chunks) {
      if (Clock::now() - last_check > std::chrono::milliseconds(50)) {
        check_for_interrupt();
        last_check = Clock::now();
      }
      visit(chunk);
    }
  }

  // The job for one chunk, whose input is `x`. `states` is contiguous, and whole.
  Steps steps(Chunk chunk, const Tensor& x, const Tensor& states) const {
    // MKL is slow to clear the result of a product by itself.
    drives.resize_({x.size(0), 2 * job.hidden}).zero_().addmm_(x, weight);
    Steps result = job;
    result.length = chunk.end - chunk.begin;
    result.starts = &starts[chunk.begin];
    result.initial =
        chunk.begin == 0 ? initial.const_data_ptr() : row(states, starts[chunk.begin - 1]);
    result.states = const_cast<char*>(row(states, starts[chunk.begin]));
    result.drives = drives.mutable_data_ptr();
    return result;
  }

  const char* row(const Tensor& states, int64_t index) const {
    return static_cast<const char*>(states.const_data_ptr()) + index * row_bytes();
  }
  int64_t row_bytes() const { return job.hidden * c10::elementSize(complex); }

  // Each task has a fixed share of the batch, whichever thread runs it, so that sums repeat.
  int64_t most_tasks() const {
    constexpr int64_t kUnitStepsPerTask = 2048;
    const int64_t work = starts.back() * job.hidden * (1 + job.layers / 8);
    const int64_t most = std::min<int64_t>(batch_at(0), at::get_num_threads());
    return std::max<int64_t>(std::min(most, work / kUnitStepsPerTask), 1);
  }

  template <class Run>
  void for_each_task(Chunk chunk, int64_t most, Run run) const {
    const int64_t batch = batch_at(chunk.begin), tasks = std::min(most, batch);
    at::parallel_for(0, tasks, 1, [&](int64_t first, int64_t last) {
      for (int64_t task = first; task < last; ++task) {
        run(task, batch * task / tasks, batch * (task + 1) / tasks);
      }
    });
  }

  at::ScalarType real, complex;
  std::vector<int64_t> starts{0};  // The first row of each time, then the number of rows.
  c10::SmallVector<Tensor, kTransitionTensors> parameters;
  Tensor weight, bias, initial;
  Tensor drives;  // Of the latest chunk.
  Steps job{};

 private:
  // Enough rows to pay for setting up W in each task.
  int64_t rows_per_chunk() const {
    constexpr int64_t kChunkBytes = 1 << 19, kRowsPerThread = 64;
    return std::max(kChunkBytes / row_bytes(), kRowsPerThread * at::get_num_threads());
  }

  void find_starts(const Tensor& input, int64_t batch, const std::optional<Tensor>& batch_sizes) {
    if (!batch_sizes) {
      for (int64_t time = 0; time < input.size(0); ++time) starts.push_back(batch * (time + 1));
    } else {
      check("batch_sizes", *batch_sizes, {batch_sizes->numel()}, at::kLong);
      const auto given = batch_sizes->accessor<const int64_t, 1>();
      for (int64_t time = 0; time < given.size(0); ++time) {
        TORCH_CHECK(
            time == 0 ? given[0] == batch : 0 < given[time] && given[time] <= given[time - 1],
            "batch_sizes must start at ", batch, ", stay positive and never grow, but has ",
            given[time], " at index ", time);
        starts.push_back(starts.back() + given[time]);
      }
    }
    TORCH_CHECK(length() > 0, "Expected sequence length to be larger than 0 in RNN");
  }

  void describe_transition(std::string_view transition, at::TensorList given) {
    TORCH_CHECK((transition == "unitary" || transition == "rotations") &&
                    given.size() == kTransitionTensors,
                "torch_polar::recurrence: no transition '", transition, "' has ", given.size(),
                " parameters");
    const int64_t n = job.hidden;
    if (transition == "unitary") {
      job.transition = Transition::kUnitary;
      check("angles", given[0], {3, n}, real);
      check("reflections", given[1], {2, n, 2}, real);
      check("permutation", given[2], {n}, at::kLong);
    } else {
      job.transition = Transition::kRotations;
      check("theta", given[0], {given[0].numel()}, real);
      check("phi", given[1], {given[0].numel()}, real);
      check("omega", given[2], {n}, real);
      job.layers = count_layers(given[0].numel(), n);
    }
    for (int k = 0; k < kTransitionTensors; ++k) {
      job.parameters[k] = parameters.emplace_back(given[k].contiguous()).const_data_ptr();
    }
    if (transition == "unitary") check_permutation(parameters[2].const_data_ptr<int64_t>(), n);
  }

  bool is_packed_;
};

std::tuple<Tensor, Tensor> recurrence(std::string_view transition, at::TensorList parameters,
                                      const Tensor& weight, const Tensor& bias, const Tensor& input,
                                      const Tensor& initial,
                                      const std::optional<Tensor>& batch_sizes) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Sequence sequence(transition, parameters, weight, bias, input, initial, batch_sizes);
  const Tensor states = new_tensor(sequence.sizes(initial.size(1)), sequence.complex);
  const int64_t tasks = sequence.most_tasks();
  sequence.for_each_chunk(/*reversed=*/false, [&](Sequence::Chunk chunk) {
    const Steps job = sequence.steps(chunk, sequence.rows(input, chunk), states);
    sequence.for_each_task(chunk, tasks, [&](int64_t, int64_t begin, int64_t end) {
      POLAR_BEST_LOOP(forward_steps)(job, begin, end);
    });
  });

  const Tensor last = new_tensor(initial.sizes(), sequence.complex);
  for (int64_t time = 0; time < sequence.length(); ++time) {
    const int64_t go_on = sequence.batch_at(time + 1), ending = sequence.batch_at(time) - go_on;
    if (ending == 0) continue;
    std::memcpy(static_cast<char*>(last.mutable_data_ptr()) + go_on * sequence.row_bytes(),
                sequence.row(states, sequence.starts[time] + go_on), ending * sequence.row_bytes());
  }
  return {states, last};
}

// Returns the gradients of the floating-point parameters of W, of weight and bias, of input if
// asked, and of initial.
std::vector<Tensor> recurrence_backward(const std::optional<Tensor>& grad_states,
                                        const std::optional<Tensor>& grad_last,
                                        const Tensor& given_states, bool of_input,
                                        std::string_view transition, at::TensorList parameters,
                                        const Tensor& weight, const Tensor& bias,
                                        const Tensor& input, const Tensor& initial,
                                        const std::optional<Tensor>& batch_sizes) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Sequence sequence(transition, parameters, weight, bias, input, initial, batch_sizes);
  const int64_t hidden = initial.size(1), tasks = sequence.most_tasks();
  check("states", given_states, sequence.sizes(hidden), sequence.complex);
  if (grad_states) check("grad_states", *grad_states, given_states.sizes(), sequence.complex);
  if (grad_last) check("grad_last", *grad_last, initial.sizes(), sequence.complex);
  const auto zeros_like = [](const Tensor& like) {
    return new_tensor(like.sizes(), like.scalar_type()).zero_();
  };

  // Each task sums into tensors of its own: one for each parameter of W, then one for the bias.
  std::vector<std::array<Tensor, kTransitionTensors + 1>> sums(tasks);
  std::vector<StepGradients> targets(tasks);
  for (int64_t task = 0; task < tasks; ++task) {
    for (int k = 0; k <= kTransitionTensors; ++k) {
      const Tensor& like = k < kTransitionTensors ? parameters[k] : bias;
      if (!like.is_floating_point()) continue;
      targets[task][k] = (sums[task][k] = zeros_like(like)).mutable_data_ptr();
    }
  }
  const Tensor states = given_states.contiguous(), grad_weight = zeros_like(weight);
  const Tensor carry =
      grad_last ? grad_last->clone(at::MemoryFormat::Contiguous) : zeros_like(initial);
  const Tensor grad_input = of_input ? new_tensor(input.sizes(), sequence.real) : Tensor();

  sequence.for_each_chunk(/*reversed=*/true, [&](Sequence::Chunk chunk) {
    const Tensor x = sequence.rows(input, chunk);
    const Tensor given = grad_states ? sequence.rows(*grad_states, chunk) : Tensor();
    Steps job = sequence.steps(chunk, x, states);
    job.grad_states = grad_states ? given.const_data_ptr() : nullptr;
    job.carry = carry.mutable_data_ptr();
    sequence.for_each_task(chunk, tasks, [&](int64_t task, int64_t begin, int64_t end) {
      POLAR_BEST_LOOP(backward_steps)(job, begin, end, targets[task]);
    });
    grad_weight.flatten(1).addmm_(x.t(), sequence.drives);
    if (!of_input) return;
    Tensor grad_x = sequence.rows(grad_input, chunk);
    at::mm_out(grad_x, sequence.drives, sequence.weight.t());
  });

  std::vector<Tensor> gradients;
  for (int k = 0; k <= kTransitionTensors; ++k) {
    if (!sums[0][k].defined()) continue;
    for (int64_t task = 1; task < tasks; ++task) sums[0][k].add_(sums[task][k]);
    gradients.push_back(sums[0][k]);
  }
  gradients.insert(gradients.end() - 1, grad_weight);
  if (of_input) gradients.push_back(grad_input);
  gradients.push_back(carry);
  return gradients;
}

template <bool kBackward>
void run_scan(const ScanLines& lines) {
  for (const Tensor& output : lines.outputs) {
    advise_huge_pages(output.mutable_data_ptr(), output.nbytes());
  }
  const Scan job{kBackward, lines.starts.dtype() == at::kComplexDouble, lines.length, lines.steps};
  const auto loop = POLAR_BEST_LOOP(scan_loop);
  lines.starts.for_each([&](char** data, const int64_t* strides, int64_t columns,
                            int64_t rows) { loop(job, data, strides, columns, rows); },
                        std::max<int64_t>(at::internal::GRAIN_SIZE / lines.length, 16));
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_polar, CPU, library) {
  library.impl("scan", scan<run_scan<false>>);
  library.impl("scan_backward", scan_backward<run_scan<true>>);
  library.impl("recurrence", recurrence);
  library.impl("recurrence_backward", recurrence_backward);
}

}  // namespace torch_polar::cpu
