// Runs a recurrence along each line of some tensors, in parallel along the lines too.
//
// Note [Sweeping lines]
// A recurrence is a Pass. It carries a State along a line, and at each position turns some input
// items into output items. The effect of several consecutive steps on the state is a Run, which can
// be found without knowing the state: for h = a h + b, it is the product of the a, and the state
// that 0 leads to. So a line can be cut up, at two levels:
//
// - A block takes a few lines, and goes along them a tile at a time. It loads the tile into shared
//   memory, in the order in which each tensor lies in memory. Each thread finds the run of one
//   segment of kSegment steps. One thread for each line applies these runs in turn, and so learns
//   the state before each segment. Each thread then takes its steps, and the block stores the tile.
// - If the lines are too few to occupy the GPU, each is cut into spans, which blocks take as if
//   they were lines. One launch finds the run of each span, a second applies those in turn, and a
//   third takes the steps.
//
// A run may refuse to be applied, as when its product has overflowed. Then the thread that is
// applying it takes those steps one by one, which is slow but gives what a plain loop gives.
// How lines are cut depends only on their number and length, so results repeat.
//
// A Pass derives from LineSet, and has:
//   Item, State, Run            A default Run has no steps; run.then(later) appends another.
//   kInputs, kOutputs           Items at each position. Outputs are the first tensors of LineSet,
//   kFirstInput                 and inputs follow the layouts of the tensors from this one on.
//   kRunInputs                  How many of the inputs `extend` looks at.
//   kMaySum                     Whether output 0 is summed along a line on which its step is 0.
//   start(span), finish(span, state), read(span, k, position)
//   extend(run, items)          Appends a step to a run.
//   apply(run, state)           Returns false, and leaves the state alone, if it refuses.
//   step(state, items)          Replaces the first kOutputs of the inputs with the outputs.
#pragma once

#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/line_set.h"
#include "math/scan.h"

namespace torch_polar::cuda {

// A sum whose error does not grow with the number of terms.
template <class Z>
struct Total {
  Z rest{}, sum{};

  POLAR_INLINE void add(Z term) {
    rest = rest + term;
    math::carry_over(rest, sum);
  }
};

// A pass, and how its lines are cut. Span number i is part i / count of line i % count.
template <class Pass>
struct Cut {
  using Item = typename Pass::Item;
  using Span = typename Pass::Span;
  using State = typename Pass::State;
  using Run = typename Pass::Run;

  Pass pass;
  int64_t parts = 1, span_length = pass.length;
  // One for each span, if a line has several.
  Run* runs = nullptr;
  State* states = nullptr;  // Before the span.
  Item* sums = nullptr;

  POLAR_INLINE Span span_number(int64_t i) const {
    const int64_t begin = i / pass.count * span_length;
    return pass.span_of(i % pass.count, begin, std::min(pass.length, begin + span_length));
  }

  POLAR_INLINE bool is_summed(int k) const { return Pass::kMaySum && k == 0 && pass.steps[0] == 0; }

  POLAR_INLINE void step_at(const Span& span, int64_t position, State& state,
                            Item (&items)[Pass::kInputs]) const {
    for_constants<0, Pass::kInputs>([&](auto k) { items[k] = pass.read(span, k, position); });
    pass.step(state, items);
  }
};

// A thread takes a whole line. For lines that are shorter than a tile.
template <class Pass>
struct Walk : Cut<Pass> {
  POLAR_INLINE void operator()(int64_t line) const {
    const Pass& pass = this->pass;
    const auto span = pass.span_of(line, 0, pass.length);
    auto state = pass.start(span);
    [[maybe_unused]] Total<typename Pass::Item> total;
    for (int64_t position = 0; position < pass.length; ++position) {
      typename Pass::Item items[Pass::kInputs];
      this->step_at(span, position, state, items);
      for_constants<0, Pass::kOutputs>([&](auto k) {
        if (!this->is_summed(k)) pass.write(span, k, position, items[k]);
      });
      if constexpr (Pass::kMaySum) total.add(items[0]);
    }
    if constexpr (Pass::kMaySum) {
      if (this->is_summed(0)) pass.write(span, 0, 0, total.sum);
    }
    pass.finish(span, state);
  }
};

// A thread applies the runs of a line's spans in turn.
template <class Pass>
struct JoinSpans : Cut<Pass> {
  POLAR_INLINE void operator()(int64_t line) const {
    const Pass& pass = this->pass;
    const auto span = pass.span_of(line, 0, pass.length);
    auto state = pass.start(span);
    auto next = this->runs[line];
    for (int64_t part = 0, i = line; part < this->parts; ++part, i += pass.count) {
      const auto run = next;
      if (part + 1 < this->parts) next = this->runs[i + pass.count];  // Loads while we compute.
      if constexpr (Pass::kOutputs > 0) this->states[i] = state;
      if (pass.apply(run, state)) continue;
      const int64_t end = std::min(pass.length, (part + 1) * this->span_length);
      for (int64_t position = part * this->span_length; position < end; ++position) {
        typename Pass::Item items[Pass::kInputs];
        this->step_at(span, position, state, items);
      }
    }
    pass.finish(span, state);
  }
};

// A thread adds up the sums of a line's spans.
template <class Pass>
struct SumSpans : Cut<Pass> {
  POLAR_INLINE void operator()(int64_t line) const {
    const Pass& pass = this->pass;
    Total<typename Pass::Item> total;
    for (int64_t part = 0; part < this->parts; ++part) {
      total.add(this->sums[part * pass.count + line]);
    }
    pass.write(pass.span_of(line, 0, 1), 0, 0, total.sum);
  }
};

inline constexpr int kSegment = 8;  // Steps that a thread takes in each tile.

// A block takes 2^width_bits spans. Thread t has segment t >> width_bits of one of them.
// With kOnlyRuns it finds the run of each span, and takes no steps.
template <class Pass, bool kOnlyRuns>
struct Sweep : Cut<Pass> {
  using Item = typename Pass::Item;
  using Span = typename Pass::Span;
  using State = typename Pass::State;
  using Run = typename Pass::Run;

  static constexpr int kThreadBits = sizeof(Item) > 8 ? 7 : 8;
  static constexpr int kMostThreads = 1 << kThreadBits;
  // With two, one loads while the other computes. Double precision needs the registers.
  static constexpr int kLeastBlocks =
      std::is_same_v<Item, float> || std::is_same_v<Item, math::Cart<float>> ? 2 : 1;
  static constexpr int kMostWidthBits = kThreadBits - 2;  // A tile is at least 32 steps long.
  static constexpr int kLoaded = kOnlyRuns ? Pass::kRunInputs : Pass::kInputs;
  static constexpr int kStored = kOnlyRuns ? 0 : Pass::kOutputs;

  struct Shared {
    // tile[k][i][t] is item k at step i of thread t. The odd length spreads steps over the banks.
    Aligned<Item> tile[kLoaded][kSegment][kMostThreads + 1];
    Span spans[1 << kMostWidthBits];
    Run runs[kMostThreads];
    State states[kMostThreads];  // Before each segment.
  };
  static_assert(sizeof(Shared) <= 64 * 1024, "compute capability 7.5 has no more");

  int width_bits;

  POLAR_INLINE int width() const { return 1 << width_bits; }
  POLAR_INLINE int tile_length() const { return kSegment << (kThreadBits - width_bits); }

  // Calls visit(i, item in the tile, span, position) for up to kSegment elements of a tensor, such
  // that neighbouring threads are at neighbouring addresses. `done` is where the tile begins.
  template <class Visit>
  POLAR_INLINE void for_elements(Shared& shared, int thread, int k, bool along, int64_t done,
                                 Visit visit) const {
    // This adds 0. It keeps the compiler from holding every index in a register from tile to tile.
    thread += static_cast<int>(done >> 62);
    // A tile is never longer than the block has threads, so a thread stays at one time if `along`.
    const int first_column =
        along ? thread / kSegment >> (kThreadBits - width_bits) : thread & (width() - 1);
    const int first_time = along ? thread & (tile_length() - 1) : (thread >> width_bits) * kSegment;
    for_constants<0, kSegment>([&](auto i) {
      const int column = first_column + (along ? i * (width() / kSegment) : 0);
      const int time = first_time + (along ? 0 : int{i});
      const Span& span = shared.spans[column];
      const int64_t position = span.begin + done + time;
      const int owner = (time / kSegment << width_bits) + column;
      if (position < span.end)
        visit(i, shared.tile[k][time % kSegment][owner].value, span, position);
    });
  }

  // Calls visit(i, items) for each of the first `steps` steps of a thread, if it has that many.
  template <class Visit>
  POLAR_INLINE void for_steps(const Shared& shared, int thread, int64_t steps, Visit visit) const {
    for (int i = 0; i < kSegment && i < steps; ++i) {
      Item items[Pass::kInputs] = {};
      for_constants<0, kLoaded>([&](auto k) { items[k] = shared.tile[k][i][thread].value; });
      visit(i, items);
    }
  }

  // A thread's share of a tile, in registers. It is loaded while the tile before is worked on.
  using Loaded = Item[kLoaded][kSegment];

  POLAR_INLINE void load_tile(const Block& block, Shared& shared, int64_t done,
                              Loaded& loaded) const {
    const Pass& pass = this->pass;
    for_constants<0, kLoaded>([&](auto k) {
      for_elements(shared, block.thread, k, pass.along[Pass::kFirstInput + k], done,
                   [&](auto i, Item&, const Span& span, int64_t position) {
                     loaded[k][i] = pass.read(span, k, position);
                   });
    });
  }

  POLAR_INLINE void share_tile(const Block& block, Shared& shared, int64_t done,
                               const Loaded& loaded) const {
    const Pass& pass = this->pass;
    block.barrier();  // Nobody needs the last tile any more.
    for_constants<0, kLoaded>([&](auto k) {
      for_elements(shared, block.thread, k, pass.along[Pass::kFirstInput + k], done,
                   [&](auto i, Item& item, const Span&, int64_t) { item = loaded[k][i]; });
    });
    block.barrier();
  }

  POLAR_INLINE void operator()(const Block& block) const {
    const Pass& pass = this->pass;
    Shared& shared = *static_cast<Shared*>(block.shared);
    const int thread = block.thread, column = thread & (width() - 1);
    const int64_t number = (block.index << width_bits) + column;
    const bool exists = number < pass.count * this->parts;
    const bool leads = exists && thread == column;  // Whether it applies the runs of its span.
    if (thread == column) shared.spans[column] = exists ? this->span_number(number) : Span{};
    block.barrier();

    const Span& span = shared.spans[column];
    const int64_t length = span.end - span.begin;
    [[maybe_unused]] Run whole;
    [[maybe_unused]] State state{};
    [[maybe_unused]] Total<Item> total;
    if (leads && !kOnlyRuns) state = this->states ? this->states[number] : pass.start(span);
    Loaded loaded = {};
    load_tile(block, shared, 0, loaded);
    for (int64_t done = 0; done < this->span_length; done += tile_length()) {
      const auto steps_from = [&](int t) { return length - done - (t >> width_bits) * kSegment; };
      share_tile(block, shared, done, loaded);
      load_tile(block, shared, done + tile_length(), loaded);
      Run run;
      for_steps(shared, thread, steps_from(thread), [&](int, auto& x) { pass.extend(run, x); });
      shared.runs[thread] = run;
      block.barrier();

      for (int t = thread; leads && t < kMostThreads && steps_from(t) > 0; t += width()) {
        if constexpr (kOnlyRuns) {
          whole.then(shared.runs[t]);
        } else {
          shared.states[t] = state;
          if (pass.apply(shared.runs[t], state)) continue;
          for_steps(shared, t, steps_from(t), [&](int, auto& x) { pass.step(state, x); });
        }
      }
      if constexpr (kStored > 0) {
        block.barrier();
        take_steps(shared, thread, steps_from(thread), total);
        block.barrier();
        for_constants<0, kStored>([&](auto k) {
          if (this->is_summed(k)) return;
          for_elements(shared, thread, k, pass.along[k], done,
                       [&](auto, Item& item, const Span& at, int64_t position) {
                         pass.write(at, k, position, item);
                       });
        });
      }
    }

    if constexpr (kOnlyRuns) {
      if (leads) this->runs[number] = whole;
    } else {
      if (leads && this->parts == 1) pass.finish(span, state);
      if constexpr (Pass::kMaySum) {
        if (!this->is_summed(0)) return;
        shared.tile[0][0][thread].value = total.sum;  // The stores above do not read this tile.
        block.barrier();
        if (!leads) return;
        for (int t = thread + width(); t < kMostThreads; t += width()) {
          total.add(shared.tile[0][0][t].value);
        }
        if (this->sums) this->sums[number] = total.sum;
        if (!this->sums) pass.write(span, 0, 0, total.sum);
      }
    }
  }

  // Replaces the inputs of a thread's segment with its outputs.
  POLAR_INLINE void take_steps(Shared& shared, int thread, int64_t steps,
                               [[maybe_unused]] Total<Item>& total) const {
    if (steps <= 0) return;
    State state = shared.states[thread];
    [[maybe_unused]] Item sum{};
    for_steps(shared, thread, steps, [&](int i, auto& items) {
      this->pass.step(state, items);
      for_constants<0, kStored>([&](auto k) { shared.tile[k][i][thread].value = items[k]; });
      if constexpr (Pass::kMaySum) sum = sum + items[0];
    });
    if constexpr (Pass::kMaySum) total.add(sum);
  }

  void launch_all() const {
    const int64_t blocks = at::ceil_div<int64_t>(this->pass.count * this->parts, width());
    launch(Grid{blocks, kMostThreads, sizeof(Shared)}, *this);
  }
};

// Queues the whole of a pass. `options` gives the device, for workspace.
template <class Pass>
void sweep_lines(const Pass& pass, const at::TensorOptions& options) {
  constexpr int64_t kLongestWalk = 16;
  constexpr int64_t kEnoughBlocks = 256;  // Two for each multiprocessor of a large GPU.
  constexpr int kLeastWidthBits = 3;      // Eight floats fill a sector of memory, 32 bytes.
  using Steps = Sweep<Pass, false>;

  if (pass.length <= kLongestWalk) return launch(pass.count, Walk<Pass>{{pass}});
  // Narrow tiles make for more blocks. But a tile should not be much longer than the lines.
  Steps steps{{pass}, Steps::kMostWidthBits};
  while (steps.width_bits > kLeastWidthBits && steps.tile_length() < pass.length &&
         pass.count < 2 * kEnoughBlocks * steps.width()) {
    --steps.width_bits;
  }
  // Spans have the inputs read twice, so they must gain more than a factor of two. One thread joins
  // them, so their number stays below the square root of the length.
  const int64_t tile = steps.tile_length();
  const int64_t parts = std::min({kEnoughBlocks * steps.width() / pass.count, pass.length / tile,
                                  static_cast<int64_t>(std::sqrt(pass.length))});
  if (parts < 4) return steps.launch_all();

  steps.span_length = at::round_up(at::ceil_div(pass.length, parts), tile);
  steps.parts = at::ceil_div(pass.length, steps.span_length);
  c10::SmallVector<at::Tensor, 3> workspace;
  const auto allocate = [&](auto*& array) {
    const int64_t bytes = pass.count * steps.parts * sizeof(*array);
    workspace.push_back(at::empty({bytes}, options.dtype(at::kByte)));
    array = static_cast<std::remove_reference_t<decltype(*array)>*>(workspace.back().data_ptr());
  };
  allocate(steps.runs);
  if (Pass::kOutputs > 0) allocate(steps.states);
  if (steps.is_summed(0)) allocate(steps.sums);
  const Cut<Pass>& cut = steps;
  Sweep<Pass, true>{cut, steps.width_bits}.launch_all();
  launch(pass.count, JoinSpans<Pass>{cut});
  if constexpr (Pass::kOutputs > 0) steps.launch_all();
  if constexpr (Pass::kMaySum) {
    if (steps.sums) launch(pass.count, SumSpans<Pass>{cut});
  }
}

}  // namespace torch_polar::cuda
