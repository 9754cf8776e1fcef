// The time loop of h' = activation(gate * (W h) + drive, bias), and its reverse.
//
// A block takes one row through all of time, and then its next row. Backward needs nothing but the
// states: it works each step out again from the state before it.
//
// Note [Long sums in single precision]
// A block adds the gradients of the parameters to `sums`, in its shared memory if there is room.
// Every kTerms steps it moves those into its row of `totals`, and leaves in `sums` the part that
// was rounded off. So the error does not grow with the length, and no float64 is needed. There are
// no atomics: the host adds up the blocks' rows, in an order that depends on the sizes alone.
#include <algorithm>
#include <cstring>

#include "cuda/recurrent/transition.h"
#include "math/activations.h"

namespace torch_polar::cuda {
namespace {

constexpr int kTerms = 64;

// One step of one row. Its inputs are fetched while the step before it is taken.
template <class T>
struct Step {
  int64_t time, row;
  Fetched<T> gate, drive;

  POLAR_INLINE Row<T> of(const Rows& rows) const { return {&rows, time, row}; }
};

// What forward and backward have in common, for one thread.
template <class T>
struct Worker {
  const Plan& plan;
  Units<T> units;
  Transition<T> transition;
  Array<T> arrays;

  template <bool kIsShared>
  static POLAR_INLINE Worker of(const Plan& plan, const Block& block, int* turn) {
    const Units<T> units{block, plan.units, turn};
    const auto array = [&](Region region) {
      return Array<T>::template of<kIsShared>(block, region);
    };
    return {plan, units, {plan, units, array(plan.constants)}, array(plan.arrays)};
  }

  POLAR_INLINE Array<T> array(int index) const { return arrays + index * units.count; }

  POLAR_INLINE void set_up() const {
    for (int s = 0; s < plan.stages.size; ++s) {
      const Stage stage = plan.stages[s];
      if (!plan.has_common_constants) transition.prepare(stage);
      transition.check(stage, array(0));
    }
    units.block.barrier();
  }

  // A block's rows are spread over its group, since packed rows are sorted by length.
  template <class F>
  POLAR_INLINE void for_each_row(F f) const {
    const int64_t group = units.block.index / plan.shares, end = (group + 1) * plan.group_rows;
    const int64_t first = group * plan.group_rows + units.block.index % plan.shares;
    for (int64_t row = first; row < end; row += plan.shares) f(row);
  }

  POLAR_INLINE T bias(int i) const { return plan.bias ? static_cast<const T*>(plan.bias)[i] : 0; }

  // Real states are held with imaginary parts of 0, which a bias or a NaN may have changed.
  POLAR_INLINE Cart<T> kept_real(Cart<T> z) const { return {z.real, plan.is_complex ? z.imag : 0}; }

  // What the activation takes, given y = W h.
  POLAR_INLINE Cart<T> unactivated(Cart<T> y, const Step<T>& step, int i) const {
    const Fetched<T>& gate = step.gate;
    return kept_real((gate.exists() ? gate[i] * admitted(gate[i], y) : y) + step.drive[i]);
  }

  POLAR_INLINE Step<T> fetch_step(const Steps& steps, int64_t number, int64_t row) const {
    const int64_t time = steps.first + number * steps.stride;
    return {time, row, units.fetch({&plan.gate, time, row}),
            units.fetch({&plan.drives, time, row})};
  }
};

template <class T>
struct Kernel {
  static constexpr int kMostThreads = most_threads(math::kIsDouble<T>);
  Plan plan;
};

// Block s fills the common constants of stage s.
template <class T>
struct Prepare : Kernel<T> {
  POLAR_INLINE void operator()(const Block& block) const {
    const Plan& plan = this->plan;
    int turn = 0;
    const Array<T> constants = Array<T>::at(plan.constants.global);
    Transition<T>{plan, {block, plan.units, &turn}, constants}.prepare(plan.stages[block.index]);
  }
};

// kIsShared says that all of the plan's regions lie in shared memory.
template <class T, bool kIsShared>
struct Forward : Kernel<T> {
  POLAR_INLINE void operator()(const Block& block) const {
    const Plan& plan = this->plan;
    int turn = 0;
    const auto worker = Worker<T>::template of<kIsShared>(plan, block, &turn);
    worker.set_up();
    Array<T> h = worker.array(0), other = worker.array(1);
    worker.for_each_row([&](int64_t row) {
      const Row<T> initial{&plan.initial, 0, row}, last{&plan.last, 0, row};
      worker.units.for_each([&](int i) { h.set(i, initial[i]); });
      for (int k = 0; k < plan.stretches.size; ++k) {
        const Steps steps = plan.stretches[k];
        if (row >= steps.rows) continue;
        Step<T> next = worker.fetch_step(steps, 0, row);
        for (int64_t number = 0; number < steps.count; ++number) {
          const Step<T> step = next;
          if (number + 1 < steps.count) next = worker.fetch_step(steps, number + 1, row);
          for (int s = 0; s < plan.stages.size; ++s) {
            const Array<T> x = h;
            worker.transition.forward(plan.stages[s], x, other, worker.array(2));
            h = other, other = x;
          }
          activate(worker, h, step);
        }
      }
      worker.units.for_each([&](int i) { last.set(i, h[i]); });
    });
  }

  // Replaces W h with the next state.
  static POLAR_INLINE void activate(const Worker<T>& worker, Array<T> h, const Step<T>& step) {
    const Plan& plan = worker.plan;
    worker.units.for_each([&](int i) {
      Cart<T> z = worker.unactivated(h[i], step, i);
      const T bias = worker.bias(i);
      with_formula<math::Activations>(plan.activation, [&]<class Activation>(Activation) {
        z = worker.kept_real(Activation::forward(z, bias));
      });
      step.of(plan.products).set(i, h[i]);
      step.of(plan.states).set(i, z);
      h.set(i, z);
    });
  }
};

// Array s is the input of stage s, and the output of the stage before. Two more follow the last.
template <class T, bool kIsShared>
struct Backward : Kernel<T> {
  struct StepBack : Step<T> {
    Fetched<T> before, product, grad_state;
  };

  POLAR_INLINE void operator()(const Block& block) const {
    const Plan& plan = this->plan;
    int turn = 0, terms = 0;
    const auto worker = Worker<T>::template of<kIsShared>(plan, block, &turn);
    const Array<T> sums = Array<T>::template of<kIsShared>(block, plan.sums);
    const Array<T> totals = Array<T>::at(plan.totals) + block.index * plan.sums_size;
    worker.units.first(plan.sums_size).for_each([&](int i) {
      sums.set(i, {0, 0}), totals.set(i, {0, 0});
    });
    worker.set_up();
    Array<T> grad = worker.array(plan.stages.size + 1), spare = worker.array(plan.stages.size + 2);
    worker.for_each_row([&](int64_t row) {
      const Row<T> of_last{&plan.grad_last, 0, row};
      worker.units.for_each([&](int i) { grad.set(i, of_last[i]); });
      for (int k = plan.stretches.size - 1; k >= 0; --k) {
        const Steps steps = plan.stretches[k];
        if (row >= steps.rows) continue;
        StepBack next = fetch_step(worker, k, steps, steps.count - 1, row);
        for (int64_t number = steps.count - 1; number >= 0; --number) {
          const StepBack step = next;
          if (number > 0) next = fetch_step(worker, k, steps, number - 1, row);
          repeat_forward(worker, step, spare);
          activate_backward(worker, step, grad, sums);
          for (int s = plan.stages.size - 1; s >= 0; --s) {
            const Stage stage = plan.stages[s];
            if (stage.kind == Factor::kDense) record(worker, stage, step, worker.array(s), grad);
            worker.transition.backward(stage, worker.array(s), worker.array(s + 1), grad, spare,
                                       sums);
          }
          if (++terms == kTerms) move_sums(worker, sums, totals), terms = 0;
        }
      }
      const Row<T> of_initial{&plan.grad_initial, 0, row};
      worker.units.for_each([&](int i) { of_initial.set(i, grad[i]); });
    });
    move_sums(worker, sums, totals);
  }

  // `steps` is stretch k.
  static POLAR_INLINE StepBack fetch_step(const Worker<T>& worker, int k, const Steps& steps,
                                          int64_t number, int64_t row) {
    const Plan& plan = worker.plan;
    const Units<T>& units = worker.units;
    const Step<T> step = worker.fetch_step(steps, number, row);
    const Fetched<T> before = number > 0
                                  ? units.fetch({&plan.states, step.time - steps.stride, row})
                                  : units.fetch(state_before_stretch(plan, k, row));
    return {step, before, units.fetch(step.of(plan.products)),
            units.fetch(step.of(plan.grad_states))};
  }

  static POLAR_INLINE Row<T> state_before_stretch(const Plan& plan, int k, int64_t row) {
    const Steps earlier = k > 0 ? plan.stretches[k - 1] : Steps{};
    if (row >= earlier.rows) return {&plan.initial, 0, row};
    return {&plan.states, earlier.first + (earlier.count - 1) * earlier.stride, row};
  }

  // Fills the arrays of the stages.
  static POLAR_INLINE void repeat_forward(const Worker<T>& worker, const StepBack& step,
                                          Array<T> spare) {
    const Plan& plan = worker.plan;
    const Units<T>& units = worker.units;
    // A row whose gates are all closed sends W a gradient of 0, but the gradients of the parameters
    // multiply that by the state. So its NaN and inf become 0.
    Cart<T> open{1, 0};
    if (step.gate.exists()) {
      const auto count_open = [&](int i) { return Cart<T>{T(!is_closed(step.gate[i])), 0}; };
      open = plan.gate.unit == 0 ? count_open(0) : units.sum(count_open);
    }
    units.for_each([&](int i) { worker.array(0).set(i, admitted(open, step.before[i])); });
    if (step.product.exists()) {
      return units.for_each([&](int i) { worker.array(1).set(i, step.product[i]); });
    }
    for (int s = 0; s < plan.stages.size; ++s) {
      worker.transition.forward(plan.stages[s], worker.array(s), worker.array(s + 1), spare);
    }
  }

  // Replaces what later steps gave the state's gradient with the gradient of W h.
  static POLAR_INLINE void activate_backward(const Worker<T>& worker, const StepBack& step,
                                             Array<T> grad, Array<T> sums) {
    const Plan& plan = worker.plan;
    const Fetched<T>& gate = step.gate;
    worker.units.for_each([&](int i) {
      const Cart<T> y = worker.array(plan.stages.size)[i];
      const Cart<T> z = worker.unactivated(y, step, i);
      const Cart<T> of_state = worker.kept_real(grad[i] + step.grad_state[i]);
      const T bias = worker.bias(i);
      math::ActivationGradients<T> of{};
      with_formula<math::Activations>(plan.activation, [&]<class Activation>(Activation) {
        of = Activation::backward(of_state, z, bias);
      });
      sums.set_real(i, sums.real(i) + of.bias);
      step.of(plan.grad_drives).set(i, of.z);
      if (gate.exists()) {
        step.of(plan.grad_gate).set(i, conj(admitted(gate[i], y)) * of.z);
        of.z = conj(gate[i]) * of.z;
      }
      grad.set(i, of.z);
    });
  }

  // The gradient of a dense W is a matrix product over all steps, which the host takes afterwards.
  static POLAR_INLINE void record(const Worker<T>& worker, const Stage& stage, const Step<T>& step,
                                  Array<T> x, Array<T> grad) {
    Rows of_x = worker.plan.record, of_grad = of_x;
    of_x.data = stage.gradients[0], of_grad.data = stage.gradients[1];
    worker.units.for_each([&](int i) {
      step.of(of_x).set(i, conj(x[i]));
      step.of(of_grad).set(i, grad[i]);
    });
  }

  // See Note [Long sums in single precision].
  static POLAR_INLINE void move_sums(const Worker<T>& worker, Array<T> sums, Array<T> totals) {
    worker.units.block.barrier();
    worker.units.first(worker.plan.sums_size).for_each([&](int i) {
      const Cart<T> total = totals[i] + sums[i], lost = sums[i] - (total - totals[i]);
      const auto finite = [](T x) { return math::is_finite(x) ? x : 0; };  // Or inf became NaN.
      sums.set(i, {finite(lost.real), finite(lost.imag)}), totals.set(i, total);
    });
    worker.units.block.barrier();
  }
};

// A group has a block for each stage, and one for the bias.
template <class T>
struct Finish : Kernel<T> {
  POLAR_INLINE void operator()(const Block& block) const {
    const Plan& plan = this->plan;
    int turn = 0;
    const Units<T> units{block, plan.units, &turn};
    const int64_t group = block.index / (plan.stages.size + 1);
    const Array<T> sums = Array<T>::at(plan.totals) + group * plan.sums_size;
    if (const int s = block.index % (plan.stages.size + 1); s < plan.stages.size) {
      const Stage stage = plan.stages[s];
      Transition<T>{plan, units, {}}.finish(stage, group, sums + stage.sums);
    } else {
      const Parameter<T> of_bias = Parameter<T>::of_units(plan.grad_bias, 1);
      units.for_each([&](int i) { of_bias.set(group * plan.units + i, sums[i]); });
    }
  }
};

struct Upload {
  static constexpr int kMostThreads = 512;
  static constexpr int64_t kWords = 500;
  int64_t words[kWords];
  int64_t* to;
  int count;

  POLAR_INLINE void operator()(const Block& block) const {
    if (block.thread < count) to[block.thread] = words[block.thread];
  }
};

template <template <class> class Body>
void launch_plan(const Plan& plan, const Grid& grid) {
  plan.in_double ? launch(grid, Body<double>{{plan}}) : launch(grid, Body<float>{{plan}});
}

// Only single precision has a kernel for the case that all lies in shared memory, since each kernel
// adds seconds to the build.
template <template <class, bool> class Body>
void launch_loop(const Plan& plan, const Grid& grid) {
  if (plan.in_double) return launch(grid, Body<double, false>{{plan}});
  const bool is_shared = !plan.arrays.global && !plan.constants.global && !plan.sums.global;
  is_shared ? launch(grid, Body<float, true>{{plan}}) : launch(grid, Body<float, false>{{plan}});
}

int64_t scratch_bytes(const Plan& plan) {
  return kScratch * (plan.in_double ? sizeof(Cart<double>) : sizeof(Cart<float>));
}

void prepare_common_constants(const Plan& plan) {
  if (!plan.has_common_constants) return;
  launch_plan<Prepare>(plan, {plan.stages.size, most_threads(plan.in_double), scratch_bytes(plan)});
}

}  // namespace

void upload(const void* from, int64_t bytes, void* to) {
  TORCH_INTERNAL_ASSERT(bytes % sizeof(int64_t) == 0);
  for (int64_t done = 0, words = bytes / sizeof(int64_t); done < words; done += Upload::kWords) {
    Upload body{};
    body.to = static_cast<int64_t*>(to) + done;
    body.count = std::min(Upload::kWords, words - done);
    std::memcpy(body.words, static_cast<const int64_t*>(from) + done, body.count * sizeof(int64_t));
    launch(Grid{1, Upload::kMostThreads}, body);
  }
}

void launch_forward(const Plan& plan, const Grid& grid) {
  prepare_common_constants(plan);
  launch_loop<Forward>(plan, grid);
}

void launch_backward(const Plan& plan, const Grid& grid) {
  prepare_common_constants(plan);
  launch_loop<Backward>(plan, grid);
}

void launch_finish(const Plan& plan, int threads) {
  launch_plan<Finish>(plan, {plan.groups * (plan.stages.size + 1), threads, scratch_bytes(plan)});
}

}  // namespace torch_polar::cuda
