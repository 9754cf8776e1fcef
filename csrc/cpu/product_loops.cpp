// prod and cumprod. The order of the factors depends on the layout but never on the thread count.
#include <ATen/Parallel.h>

#include <vector>

#include "cpu/loops.h"
#include "cpu/staging.h"
#include "math/product.h"

namespace torch_polar::cpu::CPU_CAPABILITY {
namespace {

using V = Lanes<double>;
using math::Polar;
using math::Product;

constexpr int64_t kWidth = kLanes<double>;
constexpr int64_t kBlock = 256;
constexpr int64_t kShare = 128 * kBlock;  // Of one long line, for one thread.

// Up to kBlock elements of both planes, as doubles.
struct Buffer {
  alignas(64) double magnitude[kBlock], phase[kBlock];

  // Fills whole vectors: the last is padded with ones.
  void read(const Products& job, char* const* data, const int64_t* strides, int64_t count) {
    gather({data[2], job.input_type, 1, count, strides[2]}, magnitude);
    gather({data[3], job.input_type, 1, count, strides[3]}, phase);
    for (int64_t i = count; i % kWidth != 0; ++i) magnitude[i] = 1, phase[i] = -0.0;
  }
  void write(const Products& job, char* const* data, const int64_t* strides, int64_t count) {
    scatter({data[0], job.output_type, 1, count, strides[0]}, magnitude);
    scatter({data[1], job.output_type, 1, count, strides[1]}, phase);
  }
  POLAR_INLINE Polar<V> get(int64_t i) const { return {load(magnitude + i), load(phase + i)}; }
  POLAR_INLINE void set(int64_t i, Polar<V> z) {
    store<double>(magnitude + i, z.magnitude);
    store<double>(phase + i, z.phase);
  }
};

std::array<char*, 4> advance(char* const* data, const int64_t* strides, int64_t count) {
  return {data[0] + count * strides[0], data[1] + count * strides[1], data[2] + count * strides[2],
          data[3] + count * strides[3]};
}

// One line in each lane.
template <int kSettle>
void across_lines(const Products& job, char* const* data, const int64_t* strides, int64_t lines) {
  Buffer buffer;
  Product<V> products[kBlock / kWidth];
  const auto emit = [&](char* const* to) {
    for (int64_t i = 0; i < lines; i += kWidth) buffer.set(i, products[i / kWidth].value());
    buffer.write(job, to, strides, lines);
  };
  for (int64_t k = 0; k < job.length; ++k) {
    const auto at = advance(data, job.steps.data(), k);
    buffer.read(job, at.data(), strides, lines);
    for (int64_t i = 0; i < lines; i += kWidth) {
      products[i / kWidth].times(buffer.get(i));
      if ((k + 1) % kSettle == 0) products[i / kWidth].settle();
    }
    if (job.cumulative) emit(at.data());
  }
  if (!job.cumulative) emit(data);
}

template <int kSettle>
void scan_line(const Products& job, char* const* data) {
  Buffer buffer;
  Product<double> product;
  for (int64_t start = 0; start < job.length; start += kBlock) {
    const int64_t count = std::min(kBlock, job.length - start);
    const auto at = advance(data, job.steps.data(), start);
    buffer.read(job, at.data(), job.steps.data(), count);
    for (int64_t i = 0; i < count; ++i) {
      product.times(Polar<double>{buffer.magnitude[i], buffer.phase[i]});
      if ((i + 1) % kSettle == 0) product.settle();
      buffer.magnitude[i] = product.magnitude();
      buffer.phase[i] = product.phase;
    }
    for (int64_t i = 0; i < count; i += kWidth) {
      store<double>(buffer.phase + i, math::wrap(load(buffer.phase + i)));
    }
    buffer.write(job, at.data(), job.steps.data(), count);
  }
}

template <int kSettle>
Product<double> reduce_share(const Products& job, char* const* data, int64_t begin) {
  Buffer buffer;
  Product<V> lanes;
  const int64_t end = std::min(job.length, begin + kShare);
  for (int64_t start = begin; start < end; start += kBlock) {
    const int64_t count = std::min(kBlock, end - start);
    buffer.read(job, advance(data, job.steps.data(), start).data(), job.steps.data(), count);
    for (int64_t i = 0; i < count; i += kWidth) {
      lanes.times(buffer.get(i));
      if ((i / kWidth + 1) % kSettle == 0) lanes.settle();
    }
    lanes.settle();
  }
  double scales[kWidth];
  store<double>(scales, lanes.scale);
  buffer.set(0, {lanes.mantissa, lanes.phase});
  Product<double> product;
  for (int64_t i = 0; i < kWidth; ++i) {
    product.times(Product<double>{buffer.magnitude[i], scales[i], buffer.phase[i]});
  }
  return product;
}

template <int kSettle>
void reduce_line(const Products& job, char* const* data) {
  Product<double> product;
  if (job.length <= kShare) {
    product = reduce_share<kSettle>(job, data, 0);
  } else {
    std::vector<Product<double>> shares(at::divup(job.length, kShare));
    at::parallel_for(0, shares.size(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        shares[i] = reduce_share<kSettle>(job, data, i * kShare);
    });
    for (const auto& share : shares) product.times(share);
  }
  Polar<double> value = product.value();
  scatter({data[0], job.output_type, 1, 1, 0}, &value.magnitude);
  scatter({data[1], job.output_type, 1, 1, 0}, &value.phase);
}

template <int kSettle>
void products(const Products& job, char* const* data, const int64_t* strides, int64_t lines) {
  if (job.across) {
    // Lines that lie far apart would evict each other from the cache.
    const int64_t at_once = strides[2] < job.steps[2] || job.length < 8 ? kBlock : 32;
    for (int64_t line = 0; line < lines; line += at_once) {
      across_lines<kSettle>(job, advance(data, strides, line).data(), strides,
                            std::min(at_once, lines - line));
    }
    return;
  }
  for (int64_t line = 0; line < lines; ++line) {
    (job.cumulative ? scan_line<kSettle>
                    : reduce_line<kSettle>)(job, advance(data, strides, line).data());
  }
}

}  // namespace

void product_loop(const Products& job, char* const* data, const int64_t* strides, int64_t lines) {
  (job.output_type == c10::kDouble
       ? products<math::kFactorsPerSettle<double>>
       : products<math::kFactorsPerSettle<float>>)(job, data, strides, lines);
}

}  // namespace torch_polar::cpu::CPU_CAPABILITY
