// A block of threads as the executor of the formulas in math/stages.h. See Note [Executors] there.
//
// Note [Whose unit]
// Thread t has the units t, t + threads, t + 2 threads... of every array. So work that stays within
// a unit, as a diagonal or an activation does, needs no barrier. Work that crosses units has one
// before it, and one after each of its passes: the last keeps a quick thread from overwriting its
// own units while a slow one still reads them.
#pragma once

#include <tuple>

#include "cuda/launch.cuh"
#include "cuda/recurrent/loop_plan.h"
#include "math/cartesian.h"

namespace torch_polar::cuda {

using math::Cart;

// Complex numbers in shared or global memory.
template <class T>
struct Array {
  struct alignas(2 * sizeof(T)) Number {  // So aligned, it takes one load.
    T real, imag;
  };
  Number* data;

  static POLAR_INLINE Array at(const void* data) {
    return {static_cast<Number*>(const_cast<void*>(data))};
  }
  // With kIsShared, the compiler knows where the numbers lie, and takes shorter instructions.
  template <bool kIsShared>
  static POLAR_INLINE Array of(const Block& block, Region region) {
    if (kIsShared || !region.global) return at(block.shared) + static_cast<int>(region.offset);
    return at(region.global) + block.index * region.offset;
  }

  POLAR_INLINE Array operator+(auto offset) const { return {data + offset}; }
  POLAR_INLINE Cart<T> operator[](int i) const {
    const Number z = data[i];
    return {z.real, z.imag};
  }
  POLAR_INLINE void set(int i, Cart<T> z) const { data[i] = {z.real, z.imag}; }
  POLAR_INLINE T real(int i) const { return data[i].real; }
  POLAR_INLINE void set_real(int i, T x) const { data[i].real = x; }
};

// One row of a real or complex tensor. If the tensor is absent, it reads as 0 and ignores writes.
template <class T>
struct Row {
  const Rows* rows;
  int64_t time, row;

  POLAR_INLINE bool exists() const { return rows->data; }
  POLAR_INLINE Cart<T> operator[](int i) const {
    if (!exists()) return {0, 0};
    return rows->is_complex ? Array<T>::at(address(i))[0] : Cart<T>{*address(i), 0};
  }
  POLAR_INLINE void set(int i, Cart<T> z) const {
    if (!exists()) return;
    rows->is_complex ? Array<T>::at(address(i)).set(0, z) : void(*address(i) = z.real);
  }

 private:
  POLAR_INLINE T* address(int i) const {
    const int64_t offset = time * rows->time + row * rows->row + i * rows->unit;
    return reinterpret_cast<T*>(static_cast<char*>(rows->data) + offset);
  }
};

// A row to be read later. A load from global memory takes as long as a whole step of a short W, so
// each thread asks for its first unit now, and waits for it only when it reads it.
template <class T>
struct Fetched {
  Row<T> row;
  int thread;
  Cart<T> first;

  POLAR_INLINE bool exists() const { return row.exists(); }
  POLAR_INLINE Cart<T> operator[](int i) const { return i == thread ? first : row[i]; }
};

template <class T>
struct Units {
  Block block;
  int count;
  int* turn;  // The thread's own. It tells which half of the scratch the next sum takes.

  POLAR_INLINE Units first(int other_count) const { return {block, other_count, turn}; }

  POLAR_INLINE Fetched<T> fetch(Row<T> row) const {
    return {row, block.thread, block.thread < count ? row[block.thread] : Cart<T>{0, 0}};
  }

  template <class F>
  POLAR_INLINE void for_each(F f) const {
    POLAR_UNROLL(1)  // A thread seldom has more than one unit.
    for (int i = block.thread; i < count; i += block.threads) f(i);
  }

  // All threads add the same numbers in the same order, so they get the same bits.
  template <class F>
  POLAR_INLINE Cart<T> sum(F f) const {
    Cart<T> total{0, 0};
    for_each([&](int i) { total = total + f(i); });
    for (int gap = kWarpSize / 2; gap > 0; gap /= 2) {
      total = total + block.shuffle(total, block.lane() ^ gap);
    }
    if (block.threads == kWarpSize) return total;
    // Sums take the two halves in turn. No thread can come back to this half before it has passed
    // the barrier of the next sum, which every thread reaches only after its reads here.
    const Array<T> of_warps = Array<T>::at(block.shared) + (*turn ^= 1) * kMostWarps;
    if (block.lane() == 0) of_warps.set(block.warp(), total);
    block.barrier();
    total = of_warps[0];
    for (int warp = 1; warp < block.threads / kWarpSize; ++warp) total = total + of_warps[warp];
    return total;
  }
};

// One layer of a mesh. From unit `first` on, each run of `gap` units is paired with the next run.
template <class T>
struct Pairs {
  Units<T> pairs;
  int first, gap;  // The gap is a power of two.

  template <class F>
  POLAR_INLINE void for_each(F f) const {
    pairs.for_each([&](int k) {
      const int a = first + k + (k & -gap);
      f(k, a, a + gap);
    });
  }
};

// Calls visit(Formula{}) for the formula with this index in a tuple.
template <class Formulas, size_t kIndex = 0, class Visit>
POLAR_INLINE void with_formula(int index, Visit visit) {
  if constexpr (kIndex < std::tuple_size_v<Formulas>) {
    if (index == kIndex) return visit(std::tuple_element_t<kIndex, Formulas>{});
    with_formula<Formulas, kIndex + 1>(index, visit);
  }
}

}  // namespace torch_polar::cuda
