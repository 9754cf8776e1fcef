#include "cpu/schedule.h"

#include <ATen/Parallel.h>

namespace torch_polar::cpu {
namespace {

// The loops take three dimensions at a time, and this steps through any others.
void run_on_this_thread(const Pointwise& job, const Layout& layout) {
  if (layout.dimensions.size() > 3) {
    Layout slice = layout;
    const Dimension outer = slice.dimensions.pop_back_val();
    for (int64_t i = 0; i < outer.size; ++i) {
      if (i > 0) slice.advance(outer, 1);
      run_on_this_thread(job, slice);
    }
    return;
  }
  Dimension box[3];
  std::copy(layout.dimensions.begin(), layout.dimensions.end(), box);
  POLAR_BEST_LOOP(pointwise_loop)(job, layout.data.data(), box[0], box[1], box[2]);
}

void run_in_one_pass(const Pointwise& job, const Layout& layout) {
  const int64_t count = layout.count();
  if (count <= kGrain) return run_on_this_thread(job, layout);
  at::parallel_for(0, count, kGrain, [&](int64_t begin, int64_t end) {
    layout.for_each_part(
        begin, end, [](const Dimension&) { return true; },
        [&](const Layout& part) { run_on_this_thread(job, part); });
  });
}

// Note [Converting once]
// Some formulas begin by converting an operand, which is most of their work. If that operand is
// broadcast, as the table is in `keys * table[:, None]`, one pass would convert each of its numbers
// many times. So a piece of it is converted into a buffer, and a second op then does all the work
// that needs that piece. The formula of `op` is made of those two ops', so the bits are the same.
struct Conversion {
  Op op, convert, finish;
  int first;  // The first of op's tensors that `convert` reads. Its results take their place.
};

constexpr Conversion kConversions[] = {
    {Op::mul_plain, Op::cart, Op::plain_mul_plain, 1},
    {Op::plain_div, Op::inverse_phasor, Op::plain_div_unit, 3},
    {Op::div_plain, Op::to_polar, Op::cart_of_div, 3},
    {Op::plain_div_plain, Op::to_polar, Op::plain_div, 2},
    {Op::pow, Op::cart, Op::pow_plain, 4},
};

// Runs an op as two. The broadcast operand is called the table. See Note [Converting once].
class TwoPasses {
 public:
  TwoPasses(const Pointwise& job, const Conversion& conversion)
      : job_(job),
        conversion_(conversion),
        first_(conversion.first),
        written_(signature_of(conversion.convert).outputs),
        read_(signature_of(conversion.convert).tensors - written_) {}

  // Returns false, with nothing done, if too few conversions would be saved.
  bool try_to_run(const Layout& layout) const {
    int64_t count = 1;
    for (const Dimension& dimension : layout.dimensions)
      count *= moves_table(dimension) ? dimension.size : 1;
    const int64_t total = layout.count();
    if (total - count < kLeastSaved) return false;

    const int64_t piece = kBufferBytes / (2 * c10::elementSize(working_type()));
    const auto run_range = [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += piece) {
        layout.for_each_part(
            begin, std::min(begin + piece, end),
            [&](const Dimension& dimension) { return moves_table(dimension); },
            [&](const Layout& part) { run_piece(part); });
      }
    };
    // Threads share out a large table. One thread converts a small one, and they share out its
    // uses.
    const int64_t threads = std::min<int64_t>(at::get_num_threads(), at::divup(total, kGrain));
    if (threads > 1 && count >= threads * kLeastShare) {
      at::parallel_for(0, count, count / threads, run_range);
    } else {
      run_range(0, count);
    }
    return true;
  }

 private:
  static constexpr int64_t kLeastSaved = 256, kLeastShare = 512;  // In numbers of the table.
  // It stays in the L2 cache. A smaller one would cut the other tensors into runs too short for
  // the processor to prefetch.
  static constexpr int64_t kBufferBytes = 128 << 10;

  at::ScalarType working_type() const { return job_.in_double ? at::kDouble : at::kFloat; }

  bool moves_table(const Dimension& dimension) const {
    const auto strides = dimension.strides.begin() + first_;
    return std::any_of(strides, strides + read_, [](int64_t stride) { return stride != 0; });
  }

  template <class T>
  using PerTensor = std::array<T, kMaxTensors>;

  // From some property of each of the op's tensors and of the buffer's, that of the first pass's.
  template <class T>
  PerTensor<T> for_convert(const PerTensor<T>& all, const std::array<T, 2>& buffer) const {
    PerTensor<T> out{};
    std::copy_n(all.begin() + first_, read_, std::copy_n(buffer.begin(), written_, out.begin()));
    return out;
  }

  // And that of the second pass's.
  template <class T>
  PerTensor<T> for_finish(const PerTensor<T>& all, const std::array<T, 2>& buffer) const {
    PerTensor<T> out{};
    auto next = std::copy_n(all.begin(), first_, out.begin());
    next = std::copy_n(buffer.begin(), written_, next);
    std::copy(all.begin() + first_ + read_, all.begin() + signature_of(job_.op).tensors, next);
    return out;
  }

  C10_NOINLINE void run_piece(const Layout& piece) const {
    alignas(64) char buffer[kBufferBytes];  // One complex tensor, or two planes.
    const std::array<char*, 2> starts{buffer, buffer + kBufferBytes / 2};
    const at::ScalarType type = working_type();
    Layout convert, finish;
    convert.data = for_convert(piece.data, starts);
    finish.data = for_finish(piece.data, starts);
    int64_t stride = 2 * c10::elementSize(type) / written_;
    for (const Dimension& dimension : piece.dimensions) {
      if (!moves_table(dimension)) {
        finish.dimensions.push_back({dimension.size, for_finish(dimension.strides, {0, 0})});
        continue;
      }
      convert.dimensions.push_back(
          {dimension.size, for_convert(dimension.strides, {stride, stride})});
      finish.dimensions.push_back(
          {dimension.size, for_finish(dimension.strides, {stride, stride})});
      stride *= dimension.size;
    }
    convert.coalesce();
    finish.coalesce();
    run_on_this_thread({conversion_.convert, job_.in_double, for_convert(job_.types, {type, type}),
                        for_convert(job_.negated, {false, false})},
                       convert);
    run_in_one_pass({conversion_.finish, job_.in_double, for_finish(job_.types, {type, type}),
                     for_finish(job_.negated, {false, false})},
                    finish);
  }

  const Pointwise& job_;
  const Conversion& conversion_;
  const int first_, written_, read_;  // The last two count the tensors of the first pass.
};

}  // namespace

void run_pointwise(const Pointwise& job, const Layout& layout) {
  if (layout.count() == 0) return;
  for (const Conversion& conversion : kConversions) {
    if (conversion.op == job.op && TwoPasses(job, conversion).try_to_run(layout)) return;
  }
  run_in_one_pass(job, layout);
}

}  // namespace torch_polar::cpu
