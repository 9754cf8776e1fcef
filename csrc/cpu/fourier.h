// The discrete Fourier transform of one state, of any size, without normalisation.
//
// Frequencies are left in the slots where the algorithm puts them, and the inverse takes them from
// there: the unitary RNN permutes them anyway. frequency_in() tells which is where.
#pragma once

#include <bit>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "cpu/state.h"

namespace torch_polar::cpu::CPU_CAPABILITY {
namespace {

// Sets a slot to exp(-2 pi i k / n).
template <class T>
void set_root_of_unity(State<T>& state, int64_t slot, int64_t k, int64_t n) {
  const math::Cart<double> root = math::phasor(math::wrap(-2.0 * (k % n) / n));
  state.set(slot, root.real, root.imag);
}

// a - i b and a + i b, or the other way round for the inverse.
template <bool kInverse, class V>
POLAR_INLINE void quarter_butterfly(math::Cart<V> a, math::Cart<V> b, math::Cart<V>& first,
                                    math::Cart<V>& second) {
  const math::Cart<V> minus{a.real + b.imag, a.imag - b.real},
      plus{a.real - b.imag, a.imag + b.real};
  first = kInverse ? plus : minus, second = kInverse ? minus : plus;
}

// cos and sin of 2 pi k / radix, for the odd radices.
constexpr double kCosines[3][4] = {
    {1, -0.5},
    {1, 0.30901699437494745, -0.8090169943749475},
    {1, 0.6234898018587335, -0.2225209339563144, -0.9009688679024191}};
constexpr double kSines[3][4] = {{0, 0.8660254037844386},
                                 {0, 0.9510565162951535, 0.5877852522924731},
                                 {0, 0.7818314824680298, 0.9749279121818236, 0.4338837391175581}};

// The transform of x[0] to x[kRadix - 1], in each lane.
template <int kRadix, bool kInverse, class V>
POLAR_INLINE void butterfly(math::Cart<V>* x) {
  using Z = math::Cart<V>;
  constexpr int kHalf = kRadix / 2;
  if constexpr (kRadix == 2) {
    const Z sum = x[0] + x[1];
    x[1] = x[0] - x[1], x[0] = sum;
  } else if constexpr (kRadix % 2 == 0) {
    Z even[kHalf], odd[kHalf];
    for (int k = 0; k < kHalf; ++k) even[k] = x[2 * k], odd[k] = x[2 * k + 1];
    butterfly<kHalf, kInverse>(even), butterfly<kHalf, kInverse>(odd);
    x[0] = even[0] + odd[0], x[kHalf] = even[0] - odd[0];
    quarter_butterfly<kInverse>(even[kHalf / 2], odd[kHalf / 2], x[kHalf / 2], x[3 * kHalf / 2]);
    if constexpr (kRadix == 8) {
      const V scale(0.7071067811865476);
      Z first, third, unused;
      quarter_butterfly<kInverse>(odd[1], odd[1], first, unused);
      quarter_butterfly<kInverse>(odd[3], odd[3], unused, third);
      x[1] = mad(scale, first, even[1]), x[5] = mad(-scale, first, even[1]);
      x[3] = mad(-scale, third, even[3]), x[7] = mad(scale, third, even[3]);
    }
  } else {
    const Z first = x[0];
    Z sums[kHalf], differences[kHalf];
    for (int q = 1; q <= kHalf; ++q) {
      sums[q - 1] = x[q] + x[kRadix - q], differences[q - 1] = x[q] - x[kRadix - q];
      x[0] = x[0] + sums[q - 1];
    }
    for (int k = 1; k <= kHalf; ++k) {
      Z cosines = first, sines;
      for (int q = 1; q <= kHalf; ++q) {
        const int turn = k * q % kRadix, folded = turn > kHalf ? kRadix - turn : turn;
        const V sine(kSines[kHalf - 1][folded] * (turn > kHalf ? -1 : 1));
        cosines = mad(V(kCosines[kHalf - 1][folded]), sums[q - 1], cosines);
        sines = q == 1 ? sine * differences[0] : mad(sine, differences[q - 1], sines);
      }
      quarter_butterfly<kInverse>(cosines, sines, x[k], x[kRadix - k]);
    }
  }
}

// Splits each block of `kRadix * gap` vectors into kRadix blocks, by decimation in frequency.
template <int kRadix, bool kInverse, class T>
void radix_pass(const Complex<T>* from, Complex<T>* to, int64_t vectors, int64_t gap,
                const Complex<T>* twiddles) {
  for (int64_t block = 0; block < vectors; block += kRadix * gap) {
    for (int64_t j = 0; j < gap; ++j) {
      const Complex<T>* twiddle = twiddles + j * (kRadix - 1) - 1;
      Complex<T> x[kRadix];
      for (int k = 0; k < kRadix; ++k) {
        x[k] = from[block + j + k * gap];
        if (kInverse && k > 0) x[k] = x[k] * conj(twiddle[k]);
      }
      butterfly<kRadix, kInverse>(x);
      for (int k = 0; k < kRadix; ++k) {
        to[block + j + k * gap] = !kInverse && k > 0 ? x[k] * twiddle[k] : x[k];
      }
    }
  }
}

// For a whole number of vectors with no prime factor above 7. Radix passes over whole vectors leave
// blocks of one vector. Two of those at a time are finished in registers, by Pease's algorithm.
template <class T>
class MixedRadix {
 public:
  // Empty if `vectors` has another factor. A single vector needs no pass.
  static std::vector<int> radices(int64_t vectors) {
    std::vector<int> result;
    for (int radix : {8, 4, 2, 3, 5, 7}) {
      for (; vectors % radix == 0 && !(radix == 8 && vectors == 16); vectors /= radix) {
        result.push_back(radix);
      }
    }
    return vectors == 1 ? result : std::vector<int>();
  }

  explicit MixedRadix(int64_t vectors) : vectors_(vectors), lane_twiddles_(kLaneStages) {
    int64_t gap = vectors;
    for (int radix : radices(vectors)) {
      gap /= radix;
      State<T> twiddles(gap * (radix - 1));
      for (int64_t i = 0; i < gap * kLanes<T>; ++i) {
        for (int k = 1; k < radix; ++k) {
          const int64_t slot = (i / kLanes<T> * (radix - 1) + k - 1) * kLanes<T> + i % kLanes<T>;
          set_root_of_unity(twiddles, slot, i * k, radix * gap * kLanes<T>);
        }
      }
      passes_.push_back({radix, gap, std::move(twiddles)});
    }
    for (int stage = 0; stage < kLaneStages; ++stage) {
      for (int64_t lane = 0; lane < kLanes<T>; ++lane) {
        set_root_of_unity(lane_twiddles_, stage * kLanes<T> + lane, lane >> (stage + 1),
                          kLanes<T> >> stage);
      }
    }
  }

  int64_t vectors() const { return vectors_; }

  // -1 for the slots that pad an odd number of vectors.
  int64_t frequency_in(int64_t slot) const {
    // Each lane stage moves one bit of the position within a pair, and the order comes out
    // reversed.
    const int64_t j = slot / kLanes<T>, position = slot % kLanes<T> * 2 + j % 2;
    const int64_t block = j / 2 * 2 + (position >> kLaneStages);
    if (block == vectors_) return -1;
    int64_t frequency = 0, weight = 1;
    for (const Pass& pass : passes_) {
      frequency += block / pass.gap % pass.radix * weight;
      weight *= pass.radix;
    }
    for (int bit = kLaneStages - 1; bit >= 0; --bit, weight *= 2) {
      frequency += (position >> bit & 1) * weight;
    }
    return frequency;
  }

  // `from` may be `to`. Both have an even number of vectors.
  template <bool kInverse>
  void transform(const Complex<T>* from, Complex<T>* to) const {
    if constexpr (kInverse) {
      across_lanes<true>(from, to);
      for (size_t k = passes_.size(); k-- > 0;) run<true>(passes_[k], to, to);
    } else {
      if (vectors_ % 2 == 1) to[vectors_] = broadcast<T>(0);
      for (const Pass& pass : passes_) run<false>(pass, std::exchange(from, to), to);
      across_lanes<false>(from, to);
    }
  }

 private:
  static constexpr int kLaneStages = std::bit_width(uint64_t{kLanes<T>}) - 1;

  struct Pass {
    int radix;
    int64_t gap;
    State<T> twiddles;
  };

  template <bool kInverse>
  void run(const Pass& pass, const Complex<T>* from, Complex<T>* to) const {
    static constexpr decltype(&radix_pass<2, kInverse, T>) kByRadix[] = {
        radix_pass<2, kInverse, T>,
        radix_pass<3, kInverse, T>,
        radix_pass<4, kInverse, T>,
        radix_pass<5, kInverse, T>,
        nullptr,
        radix_pass<7, kInverse, T>,
        radix_pass<8, kInverse, T>};
    kByRadix[pass.radix - 2](from, to, vectors_, pass.gap, pass.twiddles.data());
  }

  template <bool kInverse>
  void across_lanes(const Complex<T>* from, Complex<T>* to) const {
    const Complex<T>* twiddles = lane_twiddles_.data();
    for (int64_t j = 0, vectors = vectors_; j < vectors; j += 2) {
      Complex<T> x[2] = {from[j], from[j + 1]};
      for (int i = 0; i < kLaneStages; ++i) {
        const int stage = kInverse ? kLaneStages - 1 - i : i;
        const bool has_twiddle = stage < kLaneStages - 1;
        if (!kInverse) zip(x[0], x[1]);
        if (kInverse && has_twiddle) x[1] = x[1] * conj(twiddles[stage]);
        butterfly<2, kInverse>(x);
        if (!kInverse && has_twiddle) x[1] = x[1] * twiddles[stage];
        if (kInverse) unzip(x[0], x[1]);
      }
      to[j] = x[0], to[j + 1] = x[1];
    }
  }

  int64_t vectors_;
  std::vector<Pass> passes_;
  State<T> lane_twiddles_;
};

// Any size. One that MixedRadix cannot take becomes a longer convolution, by Bluestein's algorithm:
// with w[n] = exp(-i pi n^2 / N), the transform of x is w times the convolution of w x and conj(w).
template <class T>
class Fourier {
 public:
  static std::shared_ptr<const Fourier> of_size(int64_t size) {
    constexpr size_t kMostPlans = 16;
    static std::mutex mutex;
    static std::map<int64_t, std::shared_ptr<const Fourier>> plans;
    const std::lock_guard lock(mutex);
    if (plans.size() == kMostPlans && !plans.contains(size)) plans.clear();
    auto& plan = plans[size];
    if (!plan) plan = std::make_shared<const Fourier>(size);
    return plan;
  }

  explicit Fourier(int64_t size)
      : size_(size),
        is_direct_(size % kLanes<T> == 0 && is_smooth(size / kLanes<T>)),
        core_(is_direct_ ? size / kLanes<T> : convolution_vectors(size)) {
    for (int64_t slot = 0; slot < vectors_for<T>(size) * kLanes<T>; ++slot) {
      frequencies_.push_back(is_direct_ ? core_.frequency_in(slot) : slot < size ? slot : -1);
    }
    if (!is_direct_) prepare_convolution();
  }

  int64_t scratch_vectors() const { return is_direct_ ? 0 : core_.vectors(); }

  // -1 for a slot of padding.
  int64_t frequency_in(int64_t slot) const { return frequencies_[slot]; }

  // `from` may be `to`. Padding must be zero, and stays so.
  template <bool kInverse>
  void transform(const Complex<T>* from, Complex<T>* to, Complex<T>* scratch) const {
    if (is_direct_) return core_.template transform<kInverse>(from, to);
    // The filter is symmetric, so conjugating it conjugates its spectrum.
    const auto oriented = [](Complex<T> z) { return kInverse ? conj(z) : z; };
    const Complex<T>*chirp = chirp_.data(), *filter = filter_.data();
    const int64_t vectors = vectors_for<T>(size_), padded = core_.vectors();
    for (int64_t j = 0; j < vectors; ++j) scratch[j] = from[j] * oriented(chirp[j]);
    for (int64_t j = vectors; j < padded; ++j) scratch[j] = broadcast<T>(0);
    core_.template transform<false>(scratch, scratch);
    for (int64_t j = 0; j < padded; ++j) scratch[j] = scratch[j] * oriented(filter[j]);
    core_.template transform<true>(scratch, scratch);
    for (int64_t j = 0; j < vectors; ++j) to[j] = scratch[j] * oriented(chirp[j]);
  }

 private:
  static bool is_smooth(int64_t vectors) {
    return vectors == 1 || !MixedRadix<T>::radices(vectors).empty();
  }

  // The cheapest even count that is long enough. The lane stages cost about as much as two passes.
  static int64_t convolution_vectors(int64_t size) {
    const int64_t least = vectors_for<T>(2 * size - 1);
    int64_t best = 0, best_cost = INT64_MAX;
    for (int64_t vectors = least; vectors <= 2 * least; vectors += 2) {
      const int64_t passes = MixedRadix<T>::radices(vectors).size(), cost = vectors * (passes + 2);
      if (passes > 0 && cost < best_cost) best = vectors, best_cost = cost;
    }
    return best;
  }

  // The filter's spectrum is found in double, since its error would repeat at every step.
  void prepare_convolution() {
    const int64_t length = core_.vectors() * kLanes<T>;
    const MixedRadix<double> exact(length / kLanes<double>);
    State<double> filter(exact.vectors());
    chirp_ = State<T>(vectors_for<T>(size_));
    for (int64_t n = 0; n < size_; ++n) {
      set_root_of_unity(chirp_, n, n * n, 2 * size_);
      set_root_of_unity(filter, n, -n * n, 2 * size_);
      set_root_of_unity(filter, (length - n) % length, -n * n, 2 * size_);
    }
    exact.template transform<false>(filter.data(), filter.data());
    std::vector<int64_t> slot_of(length);
    for (int64_t slot = 0; slot < length; ++slot) slot_of[exact.frequency_in(slot)] = slot;
    filter_ = State<T>(core_.vectors());
    for (int64_t slot = 0; slot < length; ++slot) {
      const int64_t source = slot_of[core_.frequency_in(slot)];
      filter_.set(slot, filter.real(source) / length, filter.imag(source) / length);
    }
  }

  int64_t size_;
  bool is_direct_;
  MixedRadix<T> core_;
  std::vector<int64_t> frequencies_;
  State<T> chirp_, filter_;
};

}  // namespace
}  // namespace torch_polar::cpu::CPU_CAPABILITY
