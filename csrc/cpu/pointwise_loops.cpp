// Each formula gets one loop, over dense arrays. Other layouts are staged through small buffers.
#include <utility>

#include "cpu/loops.h"
#include "cpu/staging.h"

namespace torch_polar::cpu::CPU_CAPABILITY {
namespace {

using math::flipsign;

// `count` is at least kLanes<T>.
// An input is read at `index & mask`: with a mask of 0, one vector stands for a whole array.
template <class T>
using DenseLoop = void (*)(T* const* data, const T* signs, const int64_t* masks, int64_t count);

// The arrays of one call, read and written as the numbers that formulas take.
template <class T, bool kInOrder>
struct Arrays {
  using V = Lanes<T>;
  T* data[kMaxTensors];
  V signs[kMaxTensors];
  int64_t masks[kMaxTensors];

  POLAR_INLINE V read(V*, int k, int64_t i) const {
    return flipsign(load(data[k] + (i & masks[k])), signs[k]);
  }
  POLAR_INLINE math::Polar<V> read(math::Polar<V>*, int k, int64_t i) const {
    return {read(static_cast<V*>(nullptr), k, i), read(static_cast<V*>(nullptr), k + 1, i)};
  }
  POLAR_INLINE math::Cart<V> read(math::Cart<V>*, int k, int64_t i) const {
    const math::Cart<V> z = load_complex<T, kInOrder>(data[k] + 2 * (i & masks[k]));
    return {z.real, flipsign(z.imag, signs[k])};
  }

  POLAR_INLINE void write(V x, int64_t i) const { store<T>(data[0] + i, x); }
  POLAR_INLINE void write(math::Cart<V> z, int64_t i) const {
    store_complex<T, kInOrder>(data[0] + 2 * i, z);
  }
  template <class Two>
  POLAR_INLINE void write(Two two, int64_t i) const {
    const auto [first, second] = two;
    store<T>(data[0] + i, first);
    store<T>(data[1] + i, second);
  }
};

template <Op op, class Source, class Result, class... Operands, size_t... kIndex>
POLAR_INLINE Result compute(const Source& arrays, int64_t i, Result (*)(Operands...),
                            std::index_sequence<kIndex...>) {
  return Formula<op>::template apply<typename Source::V>(
      arrays.read(static_cast<Operands*>(nullptr), signature_of(op).starts[kIndex], i)...);
}

// The hardware prefetches for loads much better than for stores. Asking for the lines of the result
// ahead of time makes a loop that runs out of the L2 cache up to 1.7 times as fast.
template <Op op, class T, bool kInOrder>
POLAR_INLINE void prefetch_outputs(const Arrays<T, kInOrder>& arrays, int64_t i) {
  if constexpr (kLanes<T> > 1) {
    constexpr uintptr_t kAhead = 1024, kLine = 64, kWidth = signature_of(op).is_complex[0] ? 2 : 1;
    for (int k = 0; k < signature_of(op).outputs; ++k) {
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(arrays.data[k] + kWidth * i) + kAhead;
      for (uintptr_t byte = 0; byte < kWidth * sizeof(Lanes<T>); byte += kLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte), /*for writing*/ 1);
      }
    }
  }
}

template <Op op, class T>
void dense_loop(T* const* data, const T* signs, const int64_t* masks, int64_t count) {
  constexpr typename Formula<op>::template Function<Lanes<T>>* kType = nullptr;
  constexpr std::make_index_sequence<signature_of(op).operands> kOperands;
  constexpr auto& kIsComplex = signature_of(op).is_complex;
  Arrays<T, std::count(kIsComplex.begin(), kIsComplex.end(), true) < signature_of(op).tensors>
      arrays;
  for (int k = 0; k < signature_of(op).tensors; ++k) {
    arrays.data[k] = data[k];
    arrays.signs[k] = Lanes<T>(signs[k]);
    arrays.masks[k] = masks[k];
  }
  if constexpr (kLanes<T> == 1) {
    for (int64_t i = 0; i < count; ++i) arrays.write(compute<op>(arrays, i, kType, kOperands), i);
  } else {
    // The last vector may overlap the one before. It is read first, in case the op is in place.
    const int64_t end = count - kLanes<T>;
    const auto last = compute<op>(arrays, end, kType, kOperands);
    for (int64_t i = 0; i < end; i += kLanes<T>) {
      prefetch_outputs<op>(arrays, i);
      arrays.write(compute<op>(arrays, i, kType, kOperands), i);
    }
    arrays.write(last, end);
  }
}

// For fewer numbers than fill a vector.
template <class T>
void padded_loop(const Signature& signature, DenseLoop<T> loop, T* const* data, const T* signs,
                 const int64_t* masks, int64_t count) {
  T padded[kMaxTensors][2 * kLanes<T>], *arrays[kMaxTensors];
  const auto size = [&](int k) { return signature.is_complex[k] ? 2 * count : count; };
  for (int k = 0; k < signature.tensors; ++k) {
    arrays[k] = padded[k];
    std::fill_n(padded[k], 2 * kLanes<T>, T(1));
    if (k >= signature.outputs) std::copy_n(data[k], size(k), padded[k]);
  }
  loop(arrays, signs, masks, kLanes<T>);
  for (int k = 0; k < signature.outputs; ++k) std::copy_n(padded[k], size(k), data[k]);
}

#define POLAR_DENSE_LOOP(name, formula, wide) dense_loop<Op::name, T>,
template <class T>
constexpr DenseLoop<T> kDenseLoops[] = {TORCH_POLAR_PRIMITIVES(POLAR_DENSE_LOOP)};
#undef POLAR_DENSE_LOOP

constexpr int64_t kBlock = 512;    // Numbers staged at a time: all buffers fit the L1 cache.
constexpr int64_t kShortRow = 48;  // Rows shorter than this are packed together.
// A transposed operand is read whole cache lines at a time.
constexpr int64_t kTileColumns = 128;
template <class T>
constexpr int64_t kTileRows = 64 / sizeof(T);

template <class T>
void strided_loop(const Pointwise& job, char* const* data, const int64_t* strides, int64_t columns,
                  int64_t rows) {
  const Signature& signature = signature_of(job.op);
  const DenseLoop<T> loop = kDenseLoops<T>[static_cast<int>(job.op)];
  const int tensors = signature.tensors;
  const int64_t* row_strides = strides + tensors;
  const bool packed = rows > 1 && columns < kShortRow;

  T signs[kMaxTensors];
  int64_t widths[kMaxTensors], masks[kMaxTensors];
  bool in_place[kMaxTensors], staged = false, transposed = false;
  for (int k = 0; k < tensors; ++k) {
    signs[k] = job.negated[k] ? -1 : 1;
    widths[k] = signature.is_complex[k] ? 2 : 1;
    const bool constant = k >= signature.outputs && strides[k] == 0 && !(packed && row_strides[k]);
    masks[k] = constant ? 0 : -1;
    in_place[k] = job.types[k] == c10::CppTypeToScalarType<T>::value &&
                  strides[k] == widths[k] * static_cast<int64_t>(sizeof(T)) &&
                  !(packed && row_strides[k] != columns * strides[k]);
    staged |= !in_place[k] && !constant;
    transposed |= rows > 1 && row_strides[k] != 0 && row_strides[k] < strides[k];
  }
  const int64_t block_columns = std::min(columns, transposed ? kTileColumns
                                                  : staged   ? kBlock
                                                             : columns);
  const int64_t block_rows = packed ? kBlock / columns : transposed ? kTileRows<T> : 1;

  alignas(64) T buffers[kMaxTensors][2 * kTileRows<T> * kTileColumns + kGatherSlack];
  Block held[kMaxTensors] = {};
  for (int64_t row = 0; row < rows; row += block_rows) {
    for (int64_t column = 0; column < columns; column += block_columns) {
      const int64_t height = std::min(block_rows, rows - row);
      const int64_t length = std::min(block_columns, columns - column);
      T* arrays[kMaxTensors];
      int64_t pitches[kMaxTensors];
      for (int k = 0; k < tensors; ++k) {
        char* start = data[k] + row * row_strides[k] + column * strides[k];
        if (in_place[k]) {
          arrays[k] = reinterpret_cast<T*>(start);
          pitches[k] = row_strides[k] / static_cast<int64_t>(sizeof(T));
          continue;
        }
        const int64_t across = masks[k] ? length : kLanes<T>,
                      down = masks[k] || !packed ? height : 1;
        arrays[k] = buffers[k];
        pitches[k] = across * widths[k];
        // A broadcast operand is often in its buffer already.
        if (held[k].data == start && held[k].columns == across && held[k].rows >= down) continue;
        held[k] = {start, job.types[k], widths[k], across, strides[k], down, row_strides[k]};
        if (k >= signature.outputs) gather(held[k], buffers[k]);
      }
      for (int64_t left = packed ? 1 : height; left > 0; --left) {
        const int64_t count = packed ? height * length : length;
        count < kLanes<T> ? padded_loop(signature, loop, arrays, signs, masks, count)
                          : loop(arrays, signs, masks, count);
        for (int k = 0; k < tensors && left > 1; ++k) arrays[k] += pitches[k];
      }
      for (int k = 0; k < signature.outputs; ++k) {
        if (!in_place[k]) scatter(held[k], buffers[k]);
      }
    }
  }
}

}  // namespace

void pointwise_loop(const Pointwise& job, char* const* data, const int64_t* strides,
                    int64_t columns, int64_t rows) {
  (job.in_double ? strided_loop<double> : strided_loop<float>)(job, data, strides, columns, rows);
}

}  // namespace torch_polar::cpu::CPU_CAPABILITY
