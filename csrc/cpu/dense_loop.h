// Each formula gets one loop, over rows that are dense. pointwise_loops.cpp brings any other
// layout to that form.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/forms.h"
#include "math/table.h"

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
          // For so little arithmetic, the tests above would be much of the work.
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

}  // namespace
}  // namespace torch_polar::cpu::CPU_CAPABILITY
