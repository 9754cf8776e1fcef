// The stages of W, applied by a block to one state. Note [Whose unit] in executors.h says where the
// barriers go.
#pragma once

#include "cuda/recurrent/fourier.h"
#include "math/stages.h"

namespace torch_polar::cuda {

// A stage's parameter, or its gradient, as complex numbers. It lies in one tensor, or in two for a
// mesh. A part that is null reads as 0 and ignores writes.
template <class T>
struct Parameter {
  T *reals, *imags;
  int stride;

  static POLAR_INLINE Parameter of_units(const void* tensor, int parts) {
    T* data = static_cast<T*>(const_cast<void*>(tensor));
    return {data, data && parts == 2 ? data + 1 : nullptr, parts};
  }
  static POLAR_INLINE Parameter of_mesh(const void* theta, const void* phi) {
    return {of_units(theta, 1).reals, of_units(phi, 1).reals, 1};
  }

  POLAR_INLINE T real(int64_t i) const { return reals ? reals[i * stride] : 0; }
  POLAR_INLINE Cart<T> operator[](int64_t i) const {
    return {real(i), imags ? imags[i * stride] : 0};
  }
  POLAR_INLINE void set(int64_t i, Cart<T> z) const {
    if (reals) reals[i * stride] = z.real;
    if (imags) imags[i * stride] = z.imag;
  }
};

template <class T>
struct Transition {
  const Plan& plan;
  Units<T> units;
  Array<T> constants;

  // Fills the stage's constants. Other threads see them after the caller's next barrier.
  POLAR_INLINE void prepare(const Stage& stage) const {
    if (!stage.prepares) return;
    if (stage.kind == Factor::kUnitwise) {
      with_formula<math::UnitStages>(stage.formula, [&]<class Formula>(Formula) {
        Formula::prepare(units, Parameter<T>::of_units(stage.parameters[0], Formula::kParts),
                         constants_of<Formula>(stage).arrays);
      });
    } else if (is_mesh(stage)) {
      math::Rotation::prepare(units.first(stage.count),
                              Parameter<T>::of_mesh(stage.parameters[0], stage.parameters[1]),
                              constants_of<math::Rotation>(stage).arrays);
    } else {
      fourier(stage).prepare();
    }
  }

  // Stops the kernel if the indices of a permutation are none. The host cannot read them without
  // waiting for the device.
  POLAR_INLINE void check(const Stage& stage, Array<T> spare) const {
    if (stage.kind != Factor::kPermutation) return;
    const auto* indices = static_cast<const int64_t*>(stage.parameters[0]);
    units.for_each([&](int k) {
      POLAR_KERNEL_CHECK(units.block, 0 <= indices[k] && indices[k] < units.count,
                         "the permutation must hold each unit once");
      spare.set_real(indices[k], k);
    });
    units.block.barrier();
    units.for_each([&](int k) {
      POLAR_KERNEL_CHECK(units.block, spare.real(indices[k]) == T(k),
                         "the permutation must hold each unit once");
    });
    units.block.barrier();
  }

  // y = stage(x). The three arrays are distinct, and x is left as it is.
  POLAR_INLINE void forward(const Stage& stage, Array<T> x, Array<T> y, Array<T> spare) const {
    if (stage.kind == Factor::kUnitwise) {
      with_formula<math::UnitStages>(stage.formula, [&]<class Formula>(Formula) {
        Formula::forward(units, constants_of<Formula>(stage).arrays, x, y);
      });
    } else if (is_mesh(stage)) {
      mesh_forward(stage, x, y);
    } else if (is_fourier(stage)) {
      fourier(stage).run(stage.kind == Factor::kInverseFourier, x, y, spare);
    } else {
      units.block.barrier();
      if (stage.kind == Factor::kDense) {
        multiply(stage, /*adjoint=*/false, x, y);
      } else {
        const auto* indices = static_cast<const int64_t*>(stage.parameters[0]);
        units.for_each([&](int k) { y.set(k, x[indices[k]]); });
      }
      units.block.barrier();
    }
  }

  // Replaces the gradient of y with that of x, and may swap `grad` with `spare` to do so. It adds
  // this state's terms to `sums`, and may overwrite y.
  POLAR_INLINE void backward(const Stage& stage, Array<T> x, Array<T> y, Array<T>& grad,
                             Array<T>& spare, Array<T> sums) const {
    if (stage.kind == Factor::kUnitwise) {
      return with_formula<math::UnitStages>(stage.formula, [&]<class Formula>(Formula) {
        Formula::backward(units, constants_of<Formula>(stage).arrays, x, grad, sums + stage.sums);
      });
    }
    if (is_mesh(stage)) return mesh_backward(stage, y, grad, sums + stage.sums);
    const Array<T> of_y = grad, of_x = spare;
    grad = of_x, spare = of_y;
    if (is_fourier(stage)) return fourier(stage).run(stage.kind == Factor::kFourier, of_y, of_x, y);
    units.block.barrier();
    if (stage.kind == Factor::kDense) {
      multiply(stage, /*adjoint=*/true, of_y, of_x);
    } else {
      const auto* indices = static_cast<const int64_t*>(stage.parameters[0]);
      units.for_each([&](int k) { of_x.set(indices[k], of_y[k]); });
    }
    units.block.barrier();
  }

  // Writes the gradients of one group of rows, from their `sums`, which it overwrites.
  POLAR_INLINE void finish(const Stage& stage, int64_t group, Array<T> sums) const {
    const auto write = [&](Parameter<T> to) {
      units.first(stage.count).for_each([&](int i) { to.set(group * stage.count + i, sums[i]); });
    };
    if (stage.kind == Factor::kUnitwise) {
      with_formula<math::UnitStages>(stage.formula, [&]<class Formula>(Formula) {
        Formula::finish(units, Parameter<T>::of_units(stage.parameters[0], Formula::kParts), sums);
        write(Parameter<T>::of_units(stage.gradients[0], Formula::kParts));
      });
    } else if (is_mesh(stage)) {
      math::Rotation::finish(units.first(stage.count),
                             Parameter<T>::of_mesh(stage.parameters[0], stage.parameters[1]), sums);
      write(Parameter<T>::of_mesh(stage.gradients[0], stage.gradients[1]));
    }
  }

 private:
  static POLAR_INLINE bool is_mesh(const Stage& stage) {
    return stage.kind == Factor::kRotations || stage.kind == Factor::kButterfly;
  }
  static POLAR_INLINE bool is_fourier(const Stage& stage) {
    return stage.kind == Factor::kFourier || stage.kind == Factor::kInverseFourier;
  }

  POLAR_INLINE Fourier<T> fourier(const Stage& stage) const {
    return {units, plan.passes, constants + stage.constants};
  }

  template <class Formula>
  struct Constants {
    Array<T> arrays[Formula::kConstants];
  };

  template <class Formula>
  POLAR_INLINE Constants<Formula> constants_of(const Stage& stage, int first = 0) const {
    Constants<Formula> of_stage;
    for (int k = 0; k < Formula::kConstants; ++k) {
      of_stage.arrays[k] = constants + (stage.constants + k * stage.count + first);
    }
    return of_stage;
  }

  POLAR_INLINE Pairs<T> pairs_of(const Stage& stage, int layer) const {
    if (stage.kind == Factor::kButterfly) return {units.first(units.count / 2), 0, 1 << layer};
    return {units.first(math::rotations_in_layer(layer, units.count)), layer % 2, 1};
  }

  POLAR_INLINE void mesh_forward(const Stage& stage, Array<T> x, Array<T> y) const {
    units.block.barrier();
    // The first layer moves the state to y, and the rest work there. It may leave out the last
    // unit.
    if (units.count % 2 == 1 && units.block.thread == 0) y.set(units.count - 1, x[units.count - 1]);
    for (int layer = 0, first = 0; layer < stage.layers; ++layer) {
      const Pairs<T> pairs = pairs_of(stage, layer);
      math::Rotation::forward(pairs, constants_of<math::Rotation>(stage, first).arrays,
                              layer == 0 ? x : y, y);
      units.block.barrier();
      first += pairs.pairs.count;
    }
  }

  // The input of each layer is not kept, which at full capacity would take N^2 numbers for a state.
  // It is found by undoing the layer.
  POLAR_INLINE void mesh_backward(const Stage& stage, Array<T> y, Array<T> grad,
                                  Array<T> sums) const {
    units.block.barrier();
    for (int layer = stage.layers - 1, first = stage.count; layer >= 0; --layer) {
      const Pairs<T> pairs = pairs_of(stage, layer);
      first -= pairs.pairs.count;
      const auto of_layer = constants_of<math::Rotation>(stage, first);
      math::Rotation::undo(pairs, of_layer.arrays, y);
      math::Rotation::backward(pairs, of_layer.arrays, y, grad, sums + first);
      units.block.barrier();
    }
  }

  // y = W x, or W* x. Either way, neighbouring threads read neighbouring entries.
  POLAR_INLINE void multiply(const Stage& stage, bool adjoint, Array<T> x, Array<T> y) const {
    const void* matrix = adjoint ? stage.parameters[0] : stage.parameters[1];
    const int n = units.count;
    const T sign = adjoint ? -1 : 1;
    units.for_each([&](int i) {
      Cart<T> total{0, 0};
      if (stage.is_complex) {
        const Array<T> column = Array<T>::at(matrix) + i;
        POLAR_UNROLL(8)
        for (int j = 0; j < n; ++j) {
          const Cart<T> entry = column[j * n];
          total = mad(Cart<T>{entry.real, sign * entry.imag}, x[j], total);
        }
      } else {
        const T* column = static_cast<const T*>(matrix) + i;
        POLAR_UNROLL(8)
        for (int j = 0; j < n; ++j) total = mad(column[j * n], x[j], total);
      }
      y.set(i, total);
    });
  }
};

}  // namespace torch_polar::cuda
