// prod and cumprod. The order of the factors depends on the layout but never on the thread count.
#include <ATen/Parallel.h>

#include <vector>

#include "cpu/loops.h"
#include "cpu/staging.h"
#include "math/product.h"

namespace torch_polar::cpu::CPU_CAPABILITY {
namespace {

using V = Lanes<double>;
using math::any;
using math::Polar;
using math::Product;

constexpr int64_t kWidth = kLanes<double>;
constexpr int64_t kBlock = 256;
constexpr int64_t kShare = 128 * kBlock;  // Of one long line, for one thread.

// Up to kBlock elements of both planes, as doubles.
struct Buffer {
  alignas(64) double magnitude[kBlock + kGatherSlack], phase[kBlock + kGatherSlack];

  // Reads `lines` runs of `count`, one after another. Pads with ones to a multiple of `unit`.
  void read(const Products& job, char* const* data, const int64_t* steps, int64_t count,
            int64_t unit = kWidth, int64_t lines = 1, const int64_t* strides = nullptr) {
    gather(block(job.input_type, 2, data, steps, count, lines, strides), magnitude);
    gather(block(job.input_type, 3, data, steps, count, lines, strides), phase);
    for (int64_t i = lines * count; i % unit != 0; ++i) magnitude[i] = 1, phase[i] = -0.0;
  }
  void write(const Products& job, char* const* data, const int64_t* steps, int64_t count,
             int64_t lines = 1, const int64_t* strides = nullptr) {
    scatter(block(job.output_type, 0, data, steps, count, lines, strides), magnitude);
    scatter(block(job.output_type, 1, data, steps, count, lines, strides), phase);
  }
  POLAR_INLINE Polar<V> get(int64_t i) const { return {load(magnitude + i), load(phase + i)}; }
  POLAR_INLINE void set(int64_t i, Polar<V> z) {
    store<double>(magnitude + i, z.magnitude);
    store<double>(phase + i, z.phase);
  }

 private:
  static Block block(c10::ScalarType type, int k, char* const* data, const int64_t* steps,
                     int64_t count, int64_t lines, const int64_t* strides) {
    if (lines == 1 || strides[k] == count * steps[k])
      return {data[k], type, 1, lines * count, steps[k]};
    return {data[k], type, 1, count, steps[k], lines, strides[k]};
  }
};

std::array<char*, 4> advance(char* const* data, const int64_t* strides, int64_t count) {
  return {data[0] + count * strides[0], data[1] + count * strides[1], data[2] + count * strides[2],
          data[3] + count * strides[3]};
}

// Four factors that came from floats cannot overflow a double, so they need one check of range.
constexpr int kGroup = 4;

template <int kSettle>
bool can_group(const Products& job) {
  return kSettle > kGroup && job.input_type != c10::kDouble;
}

POLAR_INLINE Polar<V> grouped(Polar<V> a, Polar<V> b, Polar<V> c, Polar<V> d) {
  return {(a.magnitude * b.magnitude) * (c.magnitude * d.magnitude),
          (a.phase + b.phase) + (c.phase + d.phase)};
}

// One line in each lane.
template <int kSettle>
void across_lines(const Products& job, char* const* data, const int64_t* strides, int64_t lines) {
  Buffer buffers[kGroup];
  Product<V> products[kBlock / kWidth];
  const auto emit = [&](char* const* to) {
    for (int64_t i = 0; i < lines; i += kWidth) buffers[0].set(i, products[i / kWidth].value());
    buffers[0].write(job, to, strides, lines);
  };
  for (int64_t k = 0, group = 1; k < job.length; k += group) {
    group = !job.cumulative && can_group<kSettle>(job) && k + kGroup <= job.length ? kGroup : 1;
    for (int g = 0; g < group; ++g) {
      buffers[g].read(job, advance(data, job.steps.data(), k + g).data(), strides, lines);
    }
    for (int64_t i = 0; i < lines; i += kWidth) {
      const Polar<V> z = buffers[0].get(i);
      products[i / kWidth].times(
          group == 1 ? z : grouped(z, buffers[1].get(i), buffers[2].get(i), buffers[3].get(i)));
      if ((k + group) % kSettle == 0) products[i / kWidth].settle();
    }
    if (job.cumulative) emit(advance(data, job.steps.data(), k).data());
  }
  if (!job.cumulative) emit(data);
}

// Scans `lines` runs of `count` factors, each from `product`, which ends as that of the last run.
// It leaves the checks of range until afterwards, and returns whether they passed.
template <int kSettle>
bool scan_unchecked(const Buffer& in, Buffer& out, int64_t lines, int64_t count,
                    Product<double>& product) {
  double mantissa = 1, phase = 0;
  for (int64_t line = 0, i = 0; line < lines; ++line) {
    mantissa = product.mantissa, phase = product.phase;
    for (int64_t k = 1; k <= count; ++k, ++i) {
      out.magnitude[i] = mantissa = mantissa * in.magnitude[i];
      out.phase[i] = phase = phase + in.phase[i];
      if (kSettle < kBlock && k % kSettle == 0) phase = math::wrap(phase);
    }
  }
  for (int64_t i = lines * count; i % kWidth != 0; ++i) out.magnitude[i] = 1, out.phase[i] = 0;
  for (int64_t i = 0; i < lines * count; i += kWidth) {
    const Polar<V> z = out.get(i);
    if (any(!Product<V>::in_range(z.magnitude))) return false;
    out.set(i, Product<V>{z.magnitude, V(product.scale), z.phase}.value());
  }
  product = {mantissa, product.scale, math::wrap(phase)};
  return true;
}

// One line of any length, or as many lines as fit a buffer together.
template <int kSettle>
void scan_lines(const Products& job, char* const* data, const int64_t* strides, int64_t lines) {
  Buffer in, out;
  Product<double> product;
  for (int64_t start = 0; start < job.length; start += kBlock) {
    const int64_t count = std::min(kBlock, job.length - start);
    const auto at = advance(data, job.steps.data(), start);
    in.read(job, at.data(), job.steps.data(), count, 1, lines, strides);
    if (!scan_unchecked<kSettle>(in, out, lines, count, product)) {
      for (int64_t line = 0, i = 0; line < lines; ++line) {
        if (line > 0) product = {};
        for (int64_t k = 1; k <= count; ++k, ++i) {
          product.times(Polar<double>{in.magnitude[i], in.phase[i]});
          if (k % kSettle == 0) product.settle();
          out.magnitude[i] = product.magnitude(), out.phase[i] = math::wrap(product.phase);
        }
      }
    }
    out.write(job, at.data(), job.steps.data(), count, lines, strides);
  }
}

template <int kSettle>
Product<double> reduce_share(const Products& job, char* const* data, int64_t begin) {
  Buffer buffer;
  Product<V> lanes;
  const int64_t end = std::min(job.length, begin + kShare);
  const int64_t step = can_group<kSettle>(job) ? kGroup * kWidth : kWidth;
  for (int64_t start = begin; start < end; start += kBlock) {
    const int64_t count = std::min(kBlock, end - start);
    buffer.read(job, advance(data, job.steps.data(), start).data(), job.steps.data(), count, step);
    for (int64_t i = 0; i < count; i += step) {
      const Polar<V> z = buffer.get(i);
      lanes.times(step == kWidth ? z
                                 : grouped(z, buffer.get(i + kWidth), buffer.get(i + 2 * kWidth),
                                           buffer.get(i + 3 * kWidth)));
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
  const int64_t at_once = job.cumulative ? std::max<int64_t>(kBlock / job.length, 1) : 1;
  for (int64_t line = 0; line < lines; line += at_once) {
    const auto at = advance(data, strides, line);
    if (job.cumulative) {
      scan_lines<kSettle>(job, at.data(), strides, std::min(at_once, lines - line));
    } else {
      reduce_line<kSettle>(job, at.data());
    }
  }
}

}  // namespace

void product_loop(const Products& job, char* const* data, const int64_t* strides, int64_t lines) {
  (job.output_type == c10::kDouble
       ? products<math::kFactorsPerSettle<double>>
       : products<math::kFactorsPerSettle<float>>)(job, data, strides, lines);
}

}  // namespace torch_polar::cpu::CPU_CAPABILITY
