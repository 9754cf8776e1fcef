// The boundary between the ops, built once, and the loops, built once per instruction set.
//
// Every cpu/*_loops.cpp is compiled with CPU_CAPABILITY set to DEFAULT and, on x86, to AVX2 and
// AVX512. Declare its entry points with POLAR_DECLARE_LOOP, define them in cpu::CPU_CAPABILITY,
// keep all else in an unnamed namespace, and call them through POLAR_BEST_LOOP.
#pragma once

#include <c10/core/ScalarType.h>

#include "math/table.h"

namespace torch_polar::cpu {

enum class Capability { DEFAULT, AVX2, AVX512 };

// The one that torch uses, which obeys ATEN_CPU_CAPABILITY.
Capability capability();

#ifdef POLAR_X86
#define POLAR_DECLARE_LOOP(...) \
  namespace DEFAULT {           \
  __VA_ARGS__;                  \
  }                             \
  namespace AVX2 {              \
  __VA_ARGS__;                  \
  }                             \
  namespace AVX512 {            \
  __VA_ARGS__;                  \
  }
#define POLAR_BEST_LOOP(name)                                       \
  (cpu::capability() == cpu::Capability::AVX512 ? cpu::AVX512::name \
   : cpu::capability() == cpu::Capability::AVX2 ? cpu::AVX2::name   \
                                                : cpu::DEFAULT::name)
#else
#define POLAR_DECLARE_LOOP(...) \
  namespace DEFAULT {           \
  __VA_ARGS__;                  \
  }
#define POLAR_BEST_LOOP(name) cpu::DEFAULT::name
#endif

struct Pointwise {
  Op op;
  bool in_double;
  // For each tensor, outputs first: the type of its real components, and whether its last
  // component is to be negated on reading, which is how lazy conjugation arrives.
  std::array<c10::ScalarType, kMaxTensors> types;
  std::array<bool, kMaxTensors> negated;
};

struct Dimension {
  int64_t size = 1;
  std::array<int64_t, kMaxTensors> strides{};  // Of each tensor, in bytes.
};

// Runs over three dimensions, innermost first. `data` has the first element of each tensor.
POLAR_DECLARE_LOOP(void pointwise_loop(const Pointwise& job, char* const* data,
                                       const Dimension& columns, const Dimension& rows,
                                       const Dimension& layers))

// Products along lines of `length` elements. The tensors are the two planes of the output, then
// those of the input; `steps` are their strides along a line, in bytes.
struct Products {
  bool cumulative;
  bool across;  // Whether to take a line in each vector lane, rather than one line at a time.
  c10::ScalarType output_type, input_type;
  int64_t length;
  std::array<int64_t, 4> steps;
};

// Takes the arguments of a TensorIterator 1-d loop over the starts of lines.
POLAR_DECLARE_LOOP(void product_loop(const Products& job, char* const* data, const int64_t* strides,
                                     int64_t lines))

}  // namespace torch_polar::cpu
