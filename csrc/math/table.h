// The pointwise primitives. Each device builds its loops and registers its ops from this table.
#pragma once

#include <array>

#include "math/gradients.h"
#include "math/modrelu.h"
#include "math/writes.h"

// _(name of the op, formula, wide). A wide op computes in double whatever its dtype.
#define TORCH_POLAR_PRIMITIVES(_)                \
  _(polar, polar, false)                         \
  _(from_real, from_real, false)                 \
  _(to_polar, to_polar, false)                   \
  _(cart, cart, false)                           \
  _(rewrite, rewrite, false)                     \
  _(advance, advance, false)                     \
  _(recall, recall, true)                        \
  _(convert_changes, convert_changes, true)      \
  _(unbias, unbias, true)                        \
  _(real, real, false)                           \
  _(imag, imag, false)                           \
  _(abs, modulus, false)                         \
  _(angle, angle, false)                         \
  _(mul, mul, false)                             \
  _(mul_real, mul_real, false)                   \
  _(mul_plain, mul_plain, false)                 \
  _(plain_mul_plain, plain_mul_plain, false)     \
  _(div, div, false)                             \
  _(div_real, div_real, false)                   \
  _(real_div, real_div, false)                   \
  _(div_plain, div_plain, false)                 \
  _(cart_of_div, cart_of_div, false)             \
  _(inverse_phasor, inverse_phasor, false)       \
  _(plain_div, plain_div, false)                 \
  _(plain_div_unit, plain_div_unit, false)       \
  _(pow, pow, false)                             \
  _(pow_real, pow_real, false)                   \
  _(pow_plain, pow_plain, false)                 \
  _(plain_pow, plain_pow, false)                 \
  _(reciprocal, reciprocal, false)               \
  _(sqrt, square_root, false)                    \
  _(rsqrt, rsqrt, false)                         \
  _(neg, neg, false)                             \
  _(sgn, sgn, false)                             \
  _(exp, exponential, false)                     \
  _(exp_plain, exp_plain, false)                 \
  _(log, logarithm, false)                       \
  _(modrelu, modrelu, false)                     \
  _(plain_modrelu, plain_modrelu, false)         \
  _(modrelu_backward, modrelu_backward, false)   \
  _(modrelu_bias_grad, modrelu_bias_grad, false) \
  _(plain_mul_real, plain_mul_real, false)       \
  _(plain_div_real, plain_div_real, false)       \
  _(plain_div_plain, plain_div_plain, false)     \
  _(polar_backward, polar_backward, false)       \
  _(abs_backward, abs_backward, false)           \
  _(angle_backward, angle_backward, false)

namespace torch_polar {

#define POLAR_ENUMERATOR(name, formula, wide) name,
enum class Op { TORCH_POLAR_PRIMITIVES(POLAR_ENUMERATOR) kCount };
#undef POLAR_ENUMERATOR

// Formula<op>::apply(operands...) is the op's formula, and Function<V> its type over V.
template <Op op>
struct Formula;

#define POLAR_FORMULA(name, formula, wide)                 \
  template <>                                              \
  struct Formula<Op::name> {                               \
    static constexpr bool kWide = wide;                    \
    template <class V>                                     \
    using Function = decltype(math::formula<V>);           \
    template <class V, class... Operands>                  \
    static POLAR_INLINE auto apply(Operands... operands) { \
      return math::formula<V>(operands...);                \
    }                                                      \
  };
TORCH_POLAR_PRIMITIVES(POLAR_FORMULA)
#undef POLAR_FORMULA

// How many tensors carry a number of this form, and whether they are complex.
template <class Number>
inline constexpr int kTensors = 1;
template <class V>
inline constexpr int kTensors<math::Polar<V>> = 2;
template <class V>
inline constexpr int kTensors<math::Pair<V>> = 2;

template <class Number>
inline constexpr bool kIsComplex = false;
template <class V>
inline constexpr bool kIsComplex<math::Cart<V>> = true;

inline constexpr int kMaxOutputs = 2;
inline constexpr int kMaxTensors = 6;

// An op's tensors, outputs first, as read off the type of its formula.
struct Signature {
  const char* name;
  bool wide, returns_planes;
  int outputs = 0, tensors = 0, operands = 0;
  std::array<int, kMaxTensors> starts{};  // The first tensor of each operand.
  std::array<bool, kMaxTensors> is_complex{};

  template <class Result, class... Operands>
  constexpr Signature(const char* name, bool wide, Result (*)(Operands...))
      : name(name),
        wide(wide),
        returns_planes(std::is_same_v<Result, math::Polar<float>>),
        outputs(kTensors<Result>) {
    add<Result>();
    ((starts[operands++] = tensors, add<Operands>()), ...);
  }

 private:
  template <class Number>
  constexpr void add() {
    for (int k = 0; k < kTensors<Number>; ++k) is_complex[tensors++] = kIsComplex<Number>;
  }
};

#define POLAR_SIGNATURE(name, formula, wide) \
  Signature(#name, wide, static_cast<Formula<Op::name>::Function<float>*>(nullptr)),
inline constexpr Signature kSignatures[] = {TORCH_POLAR_PRIMITIVES(POLAR_SIGNATURE)};
#undef POLAR_SIGNATURE

constexpr const Signature& signature_of(Op op) {
  return kSignatures[static_cast<int>(op)];
}

}  // namespace torch_polar
