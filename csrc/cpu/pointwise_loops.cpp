// Each formula gets one loop, over dense arrays. Other layouts are copied through small buffers.
#include <memory>
#include <optional>
#include <utility>

#include "cpu/gather.h"
#include "cpu/loops.h"

namespace torch_polar::cpu::CPU_CAPABILITY {
namespace {

using math::flipsign;

constexpr int64_t kLine = 64;  // Bytes in a cache line.

// Whether the op does so little arithmetic that moving its numbers is most of its time.
constexpr bool is_light(Op op) {
  return op == Op::mul || op == Op::div || op == Op::mul_real || op == Op::plain_mul_plain ||
         op == Op::plain_div_unit;
}

// The arguments of a dense loop: for each tensor, outputs first, where its rows lie.
template <class T>
struct Rows {
  char* data[kMaxTensors];
  int64_t pitches[kMaxTensors], layer_pitches[kMaxTensors];  // In bytes.
  Form forms[kMaxTensors];
  // An input is read at `index & mask`: with a mask of 0, one vector stands for a whole row.
  // The two planes of an operand have the same mask.
  int64_t masks[kMaxTensors];
  T signs[kMaxTensors];  // -1 for an input that is lazily negated or conjugated, or else 1.
  bool overwrites_input, prefetches;
};

// Takes `depth` layers of `height` rows. `length` is at least kLanes<T>, and a multiple of it if
// the op overwrites an input.
template <class T>
using DenseLoop = void (*)(const Rows<T>& rows, int64_t length, int64_t height, int64_t depth);

// The forms that a dense loop takes. Choosing among them costs as much as a product.
enum class Forms { kAllDense, kAllHalves, kAny };

// One row of each tensor, read and written as the numbers that formulas take. The null pointer
// given to read() only picks the overload. If every tensor is complex, kInOrder is false, and the
// lanes may be in any order that loads and stores share.
template <class T, bool kInOrder, Forms kForms>
struct Arrays {
  using V = Lanes<T>;
  char* data[kMaxTensors];
  Form forms[kMaxTensors];
  V signs[kMaxTensors];
  int64_t masks[kMaxTensors];

  POLAR_INLINE T* dense(int k) const { return reinterpret_cast<T*>(data[k]); }

  POLAR_INLINE Form form(int k) const {
    return kForms == Forms::kAny         ? forms[k]
           : kForms == Forms::kAllHalves ? Form::kHalves
                                         : Form::kDense;
  }
  POLAR_INLINE V number(int k, int64_t i) const {
    return flipsign(load_as<T>(form(k), data[k], i), signs[k]);
  }

  POLAR_INLINE V read(V*, int k, int64_t i) const { return number(k, i & masks[k]); }
  POLAR_INLINE math::Polar<V> read(math::Polar<V>*, int k, int64_t i) const {
    return {number(k, i & masks[k]), number(k + 1, i & masks[k])};
  }
  POLAR_INLINE math::Cart<V> read(math::Cart<V>*, int k, int64_t i) const {
    const math::Cart<V> z = load_complex<T, kInOrder>(dense(k) + 2 * (i & masks[k]));
    return {z.real, flipsign(z.imag, signs[k])};
  }

  POLAR_INLINE void write(V x, int64_t i, int k = 0) const { store_as<T>(form(k), data[k], i, x); }
  POLAR_INLINE void write(math::Cart<V> z, int64_t i) const {
    store_complex<T, kInOrder>(dense(0) + 2 * i, z);
  }
  template <class Two>
  POLAR_INLINE void write(Two two, int64_t i) const {
    const auto [first, second] = two;
    write(first, i, 0);
    write(second, i, 1);
  }
};

template <Op op, class Source, class Result, class... Operands, size_t... kIndex>
POLAR_INLINE Result compute(const Source& arrays, int64_t i, Result (*)(Operands...),
                            std::index_sequence<kIndex...>) {
  return Formula<op>::template apply<typename Source::V>(
      arrays.read(static_cast<Operands*>(nullptr), signature_of(op).starts[kIndex], i)...);
}

// Asks for the cache lines of the result that the loop will soon write.
template <Op op, class Row>
POLAR_INLINE void prefetch_outputs(const Row& arrays, int64_t i) {
  constexpr uintptr_t kAhead = 1024, kWidth = signature_of(op).is_complex[0] ? 2 : 1;
  for (int k = 0; k < signature_of(op).outputs; ++k) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(arrays.dense(k) + kWidth * i) + kAhead;
    for (uintptr_t byte = 0; byte < kWidth * sizeof(typename Row::V); byte += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte), /*for writing*/ 1);
    }
  }
}

template <Op op, class T, Forms kForms = Forms::kAllDense>
void dense_loop(const Rows<T>& rows, int64_t length, int64_t height, int64_t depth) {
  constexpr typename Formula<op>::template Function<Lanes<T>>* kType = nullptr;
  constexpr std::make_index_sequence<signature_of(op).operands> kOperands;
  constexpr auto& kIsComplex = signature_of(op).is_complex;
  constexpr int kCount = signature_of(op).tensors;
  Arrays<T, std::count(kIsComplex.begin(), kIsComplex.end(), true) < kCount, kForms> arrays;
  for (int k = 0; k < kCount; ++k) {
    arrays.signs[k] = Lanes<T>(rows.signs[k]);
    arrays.masks[k] = rows.masks[k];
    arrays.forms[k] = rows.forms[k];
  }
  const bool prefetches = kLanes<T> > 1 && rows.prefetches && rows.forms[0] == Form::kDense;
  const int64_t last = length - kLanes<T>;
  // In a long row, the first and last vectors overlap their neighbours so that all between are
  // aligned. In a short one, the extra vector would cost more than that saves.
  const uintptr_t misalignment =
      rows.overwrites_input || length < 16 * kLanes<T> ? 0 : kLanes<T> - 1;
  for (int64_t layer = 0; layer < depth; ++layer) {
    for (int k = 0; k < kCount; ++k) arrays.data[k] = rows.data[k] + layer * rows.layer_pitches[k];
    for (int64_t left = height;;) {
      const uintptr_t lane =
          reinterpret_cast<uintptr_t>(arrays.data[0]) / (sizeof(T) << kIsComplex[0]);
      int64_t next = kLanes<T> - (lane & misalignment);
      for (int64_t i = 0;; i = std::min(next, last), next += kLanes<T>) {
        if (prefetches) prefetch_outputs<op>(arrays, i);
        arrays.write(compute<op>(arrays, i, kType, kOperands), i);
        if (i == last) break;
        if constexpr (is_light(op) && kForms != Forms::kAny && kLanes<T> > 1) {
          // The middle of the row again, with the least bookkeeping.
          for (; next < last && !prefetches; next += kLanes<T>)
            arrays.write(compute<op>(arrays, next, kType, kOperands), next);
        }
      }
      if (--left == 0) break;
      for (int k = 0; k < kCount; ++k) arrays.data[k] += rows.pitches[k];
    }
  }
}

// Takes rows of any length: what the dense loop cannot take is padded to a vector.
template <class T>
void padded_loop(const Signature& signature, DenseLoop<T> loop, const Rows<T>& rows, int64_t length,
                 int64_t height, int64_t depth) {
  const int64_t rest = length < kLanes<T> || rows.overwrites_input ? length % kLanes<T> : 0;
  if (rest < length) loop(rows, length - rest, height, depth);
  for (int64_t row = 0; row < height * depth && rest > 0; ++row) {
    alignas(64) T vectors[kMaxTensors][2 * kLanes<T>];
    Rows<T> padded = rows;
    const auto width = [&](int k) { return signature.is_complex[k] ? 2 : 1; };
    const auto start = [&](int k) {
      const int64_t offset = row % height * rows.pitches[k] + row / height * rows.layer_pitches[k];
      return reinterpret_cast<T*>(rows.data[k] + offset) +
             width(k) * ((length - rest) & rows.masks[k]);
    };
    for (int k = 0; k < signature.tensors; ++k) {
      padded.data[k] = reinterpret_cast<char*>(vectors[k]);
      std::fill_n(vectors[k], 2 * kLanes<T>, T(1));
      if (k >= signature.outputs) std::copy_n(start(k), width(k) * rest, vectors[k]);
    }
    loop(padded, kLanes<T>, 1, 1);
    for (int k = 0; k < signature.outputs; ++k) std::copy_n(vectors[k], width(k) * rest, start(k));
  }
}

#define POLAR_DENSE_LOOP(name, formula, wide) dense_loop<Op::name, T>,
template <class T>
constexpr DenseLoop<T> kDenseLoops[] = {TORCH_POLAR_PRIMITIVES(POLAR_DENSE_LOOP)};
#undef POLAR_DENSE_LOOP

// The loop that reads these forms in place, or null. Only the light ops on planes have one.
template <class T, Forms kForms>
DenseLoop<T> loop_for([[maybe_unused]] Op op) {
  if constexpr (std::is_same_v<T, float> && kLanes<T> > 1) {
    if (op == Op::mul) return dense_loop<Op::mul, T, kForms>;
    if (op == Op::div) return dense_loop<Op::div, T, kForms>;
    if (op == Op::mul_real) return dense_loop<Op::mul_real, T, kForms>;
  }
  return nullptr;
}

Form form_of(c10::ScalarType type, int64_t stride, bool is_output) {
  if (type == c10::kHalf && stride == sizeof(c10::Half)) return Form::kHalves;
  if (type != c10::kFloat || is_output) return Form::kDense;
  return stride == 2 * sizeof(float)   ? Form::kEverySecond
         : stride == 3 * sizeof(float) ? Form::kEveryThird
                                       : Form::kDense;
}

constexpr int64_t kBlock = 512;    // Numbers buffered at a time: all buffers fit the L1 cache.
constexpr int64_t kShortRow = 48;  // Rows shorter than this are packed together.
// With a transposed operand, a block is a tile that fills much of the L2 cache. Memory is fast only
// when read in long runs, and here some runs are rows of the tile and some are columns.
constexpr int64_t kTileColumns = 1024;

// Cuts a loop of any layout into blocks for the dense loop. A tensor is `direct` if that loop can
// use its memory as it is; any other is gathered into a buffer, or scattered from one. An input is
// `constant` if each of its rows repeats one number, and then one vector is buffered for each row.
// Short rows may be `packed`: those of a block are laid end to end, and run as one.
template <class T>
class StridedLoop {
 public:
  StridedLoop(const Pointwise& job, char* const* data, const Dimension& columns,
              const Dimension& rows, const Dimension& layers)
      : job_(job),
        signature_(signature_of(job.op)),
        data_(data),
        columns_(columns),
        rows_(rows),
        layers_(layers) {
    block_.overwrites_input = block_.prefetches = false;
#ifdef POLAR_HAS_VECTORS
    block_.prefetches = isa::should_prefetch_stores();
#endif
    for (int k = 0; k < signature_.tensors; ++k) {
      block_.signs[k] = job.negated[k] ? -1 : 1;
      block_.forms[k] = Form::kDense;
      if (k < signature_.outputs)
        block_.overwrites_input |=
            std::count(data + signature_.outputs, data + signature_.tensors, data[k]) > 0;
    }
    choose_access();
    if (rows.size > 1 && columns.size < kShortRow && should_pack()) pack();
    choose_block();
  }

  void run() {
    for (int64_t layer = 0; layer < layers_.size; layer += block_layers_) {
      const int64_t depth = std::min(block_layers_, layers_.size - layer);
      for (int64_t row = 0; row < rows_.size; row += block_rows_) {
        const int64_t height = std::min(block_rows_, rows_.size - row);
        for (int64_t column = 0, length = 0; column < columns_.size; column += length) {
          // The last block must hold at least a vector, since padded_loop pads no Form but kDense.
          const int64_t left = columns_.size - column;
          length = left <= block_columns_
                       ? left
                       : block_columns_ - (left < block_columns_ + kLanes<T>)*kLanes<T>;
          run_block(column, row, layer, length, height, depth);
        }
      }
    }
  }

 private:
  static constexpr int64_t kPerLine = kLine / sizeof(T);

  int64_t width(int k) const { return signature_.is_complex[k] ? 2 : 1; }
  bool is_constant(int k) const { return block_.masks[k] == 0; }
  bool is_buffered(int k) const { return !is_direct_[k] && !is_constant(k); }

  template <class Test>
  bool any_tensor(Test test) const {
    for (int k = 0; k < signature_.tensors; ++k) {
      if (test(k)) return true;
    }
    return false;
  }

  // Makes constant each operand for all of whose tensors `repeats` holds.
  template <class Test>
  void find_constants(Test repeats) {
    std::fill_n(block_.masks, kMaxTensors, -1);
    for (int operand = 0; operand < signature_.operands; ++operand) {
      const int first = signature_.starts[operand];
      const int last = (operand + 1 < signature_.operands ? signature_.starts[operand + 1]
                                                          : signature_.tensors) -
                       1;
      if (repeats(first) && repeats(last)) block_.masks[first] = block_.masks[last] = 0;
    }
  }

  void choose_access() {
    find_constants([&](int k) { return columns_.strides[k] == 0; });
    const DenseLoop<T> versatile = columns_.size < kShortRow || block_.overwrites_input
                                       ? nullptr
                                       : loop_for<T, Forms::kAny>(job_.op);
    loop_ = kDenseLoops<T>[static_cast<int>(job_.op)];
    for (int k = 0; k < signature_.tensors; ++k) {
      is_direct_[k] = job_.types[k] == c10::CppTypeToScalarType<T>::value &&
                      (columns_.strides[k] == width(k) * int64_t{sizeof(T)} ||
                       (columns_.size == 1 && !is_constant(k)));
      if (versatile)
        block_.forms[k] = form_of(job_.types[k], columns_.strides[k], k < signature_.outputs);
      if (block_.forms[k] != Form::kDense) loop_ = versatile, is_direct_[k] = true;
    }
    if (!any_tensor([&](int k) { return block_.forms[k] != Form::kHalves; }))
      loop_ = loop_for<T, Forms::kAllHalves>(job_.op);
  }

  // Of short rows. Unpacked, one that ends within a vector has that vector's work done twice.
  bool should_pack() const {
    const bool is_ragged = columns_.size % kLanes<T> != 0;
    return columns_.size < std::max<int64_t>(kLanes<T>, 8) ||
           any_tensor([&](int k) { return is_buffered(k); }) ||
           (is_ragged && (block_.overwrites_input || !is_light(job_.op)));
  }

  void pack() {
    is_packed_ = true;
    const bool spans_layers = layers_.size > 1 && 2 * rows_.size * columns_.size <= kBlock;
    find_constants([&](int k) {
      return columns_.strides[k] == 0 && rows_.strides[k] == 0 &&
             !(spans_layers && layers_.strides[k] != 0);
    });
    for (int k = 0; k < signature_.tensors; ++k) {
      is_direct_[k] &= rows_.strides[k] == columns_.size * columns_.strides[k] &&
                       (!spans_layers || layers_.strides[k] == rows_.size * rows_.strides[k]);
    }
  }

  void choose_block() {
    for (int k = 0; k < signature_.tensors; ++k) buffers_[k] = small_buffers_[k];
    const auto is_transposed = [&](int k) {
      return !is_direct_[k] && rows_.strides[k] != 0 && rows_.strides[k] < columns_.strides[k];
    };
    if (!is_packed_ && rows_.size * columns_.size > kBlock && any_tensor(is_transposed))
      return choose_tile();
    const bool buffers_rows = is_packed_ || any_tensor([&](int k) { return is_buffered(k); });
    const bool buffers_constants = any_tensor(
        [&](int k) { return is_constant(k) && (rows_.strides[k] || layers_.strides[k]); });
    block_columns_ = buffers_rows ? std::min(columns_.size, kBlock) : columns_.size;
    block_rows_ = buffers_rows        ? kBlock / block_columns_
                  : buffers_constants ? kBlock / kLanes<T>
                                      : rows_.size * layers_.size;
    block_layers_ = std::max<int64_t>(block_rows_ / rows_.size, 1);
  }

  void choose_tile() {
    block_columns_ = std::min(columns_.size, kTileColumns);
    block_rows_ = std::min(rows_.size, (2 * block_columns_ > kTileColumns ? 4 : 2) * kPerLine);
    block_layers_ = 1;
    // Rows that are an odd number of lines apart do not fall on the same sets of the cache.
    tile_pitch_ = ((block_columns_ + kPerLine - 1) / kPerLine | 1) * kPerLine;
    const auto lines = [&](int k) {
      return is_buffered(k) ? block_rows_ * tile_pitch_ * width(k) / kPerLine + 1 : 0;
    };
    int64_t total = 0;
    for (int k = 0; k < signature_.tensors; ++k) total += lines(k);
    tiles_.reset(new Line[total]);
    Line* next = tiles_.get();
    for (int k = 0; k < signature_.tensors; next += lines(k++)) {
      if (is_buffered(k)) buffers_[k] = next->numbers;
    }
  }

  void run_block(int64_t column, int64_t row, int64_t layer, int64_t length, int64_t height,
                 int64_t depth) {
    for (int k = 0; k < signature_.tensors; ++k) {
      const int64_t row_stride = rows_.strides[k], layer_stride = layers_.strides[k];
      char* start =
          data_[k] + layer * layer_stride + row * row_stride + column * columns_.strides[k];
      if (is_direct_[k]) {
        block_.data[k] = start;
        block_.pitches[k] = row_stride;
        block_.layer_pitches[k] = layer_stride;
        continue;
      }
      // Rows that repeat are buffered only once, unless they are to be run as one.
      const bool is_spread = is_packed_ && !is_constant(k);
      const int64_t across = is_constant(k) ? kLanes<T> : length;
      const int64_t down = is_spread || row_stride ? height : 1,
                    deep = is_spread || layer_stride ? depth : 1;
      const int64_t gap = tiles_ && !is_constant(k) ? tile_pitch_ - length : 0;
      const int64_t pitch = (across + gap) * width(k) * sizeof(T);
      block_.data[k] = reinterpret_cast<char*>(buffers_[k]);
      block_.pitches[k] = down > 1 ? pitch : 0;
      block_.layer_pitches[k] = deep > 1 ? down * pitch : 0;
      // A broadcast operand is often in its buffer already.
      std::optional<Block>& held = held_[k];
      if (held && held->data == start && held->columns == across && held->rows >= down &&
          held->layers >= deep)
        continue;
      held = {start, job_.types[k], width(k), across,       columns_.strides[k],
              down,  row_stride,    deep,     layer_stride, gap};
      if (k >= signature_.outputs) gather(*held, buffers_[k]);
    }
    if (is_packed_) length *= height * depth, height = depth = 1;
    padded_loop(signature_, loop_, block_, length, height, depth);
    for (int k = 0; k < signature_.outputs; ++k) {
      if (!is_direct_[k]) scatter(*held_[k], buffers_[k]);
    }
  }

  const Pointwise& job_;
  const Signature& signature_;
  char* const* data_;
  const Dimension &columns_, &rows_, &layers_;

  DenseLoop<T> loop_;
  Rows<T> block_;
  bool is_direct_[kMaxTensors], is_packed_ = false;
  int64_t block_columns_, block_rows_, block_layers_;
  std::optional<Block> held_[kMaxTensors];  // What each buffer holds.
  T* buffers_[kMaxTensors];
  // Room for kBlock complex numbers, or for a complex vector in each row of a tile.
  alignas(kLine) T small_buffers_[kMaxTensors][2 * std::max(kBlock, 4 * kPerLine * kLanes<T>) +
                                               2 * kGatherSlack];

  struct alignas(kLine) Line {
    T numbers[kPerLine];
  };
  std::unique_ptr<Line[]> tiles_;
  int64_t tile_pitch_ = 0;
};

}  // namespace

void pointwise_loop(const Pointwise& job, char* const* data, const Dimension& columns,
                    const Dimension& rows, const Dimension& layers) {
  if (job.in_double) return StridedLoop<double>(job, data, columns, rows, layers).run();
  StridedLoop<float>(job, data, columns, rows, layers).run();
}

}  // namespace torch_polar::cpu::CPU_CAPABILITY
