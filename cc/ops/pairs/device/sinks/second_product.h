// The sum of the weights times the columns' vectors, on the matrix units. The weights go from the
// registers of the first product straight into the second.
#pragma once

#include "gpu/device/scalar_math.h"
#include "ops/pairs/device/products.h"
#include "ops/pairs/device/sinks/sink.h"

namespace jax_ops::pairs {

// Each of its terms has its own weights and values, of one type and width. With kIsBounded no
// weight is above 1. For each tile it is given `set`, `pack`, `rescale`, `start` and `pin`.
template <class Loop, bool kIsBounded, class First, class... Others>
class SecondProduct {
  static constexpr int kRows = Loop::kRows, kColumns = Loop::kColumns;
  static constexpr int kTerms = 1 + sizeof...(Others), kParts = First::kParts;
  static constexpr int kSums = 16 * (kParts - 1) + First::kLastSums;  // Of a row, in a thread.
  static constexpr bool kIsExact = First::kPieces == 2;
  static constexpr bool kHasUnits = kIsSame<typename First::Element, Float16>;
  using Layout = typename Loop::Layout;
  using Weights = RoundedWeights<typename First::Element, kRows, kColumns>;

 public:
  JAX_OPS_DEVICE SecondProduct() {
    unrolled<kRows>([&](int r) { factors_[r] = 1, largest_[r] = 0, units_[r] = 0; });
  }

  template <class Use>
  JAX_OPS_DEVICE void each_product(Use use) {
    use(*this);
  }

  JAX_OPS_DEVICE void set(int term, int r, int c, float weight) { weights_[term][r][c] = weight; }

  // Multiplies the sums of the tiles before this one, in `rescale`.
  JAX_OPS_DEVICE void scale(int r, float factor) { factors_[r] = factor; }

  // Rounds the weights. float16 has little range, so each row's are first scaled to fill
  // it, by a power of two that its sums share.
  JAX_OPS_DEVICE void pack() {
    unrolled<kRows>([&](int r) {
      float scale = 1;
      if constexpr (kHasUnits) {
        const uint32_t exponent = kIsBounded ? 127 << 23 : exponent_of(r);
        scale = bit_cast<float>(((2u * 127 + 14) << 23) - exponent);
        if (!kIsExact && !kIsBounded) factors_[r] = factors_[r] * units_[r] * scale;
        units_[r] = bit_cast<float>(exponent - (14 << 23));
      }
      unrolled<kTerms>([&](int term) { round(weights_[term][r], scale, rounded_[term], r); });
    });
  }

  JAX_OPS_DEVICE void rescale() {
    unrolled<kRows>([&](int r) {
      unrolled<kSums>([&](int c) { sum(r, c) *= factors_[r]; });
      factors_[r] = 1;
    });
    pin();
  }

  JAX_OPS_DEVICE void start(Loop& loop) {
    if constexpr (kIsExact) {
      // Each tile's product is added on the FMA units, which round where the matrix units truncate.
      unrolled<kParts>([&](int part) {
        float own[kRows][16];
        loop.multiply_part(First{}, part, rounded_[0], own);
        unrolled<kRows>([&](int r) {
          unrolled<16>([&](int c) { sums_[part][r][c] += own[r][c] * units_[r]; });
        });
      });
    } else {
      int term = 0;
      List<First, Others...>::each(
          [&](auto values) { loop.start_values(values, rounded_[term++], sums_); });
    }
  }

  JAX_OPS_DEVICE void pin() {
    if constexpr (!kIsExact)
      unrolled<kRows>([&](int r) { unrolled<kSums>([&](int c) { Loop::pin(sum(r, c)); }); });
  }

  // A result that is whole is multiplied by `factor(r)` and rounded to `Rounded`.
  template <class Rounded, class Factor>
  JAX_OPS_DEVICE void store_as(const typename Loop::Work& work, int buffer, Factor factor) const {
    if (kIsSame<Rounded, float> || work.arguments.splits.value * work.arguments.parts.value > 1)
      return store<float>(work, buffer, [](int) { return 1.f; });
    store<Rounded>(work, buffer, factor);
  }

 private:
  JAX_OPS_DEVICE float& sum(int r, int c) { return sums_[c / 16][r][c % 16]; }

  template <class T, class Factor>
  JAX_OPS_DEVICE void store(const typename Loop::Work& work, int buffer, Factor factor) const {
    unrolled<kRows>([&](int r) {
      const float own = factor(r) * (kHasUnits && !kIsExact ? units_[r] : 1);
      store_row<Layout, kSums, First::kWidth>(
          work.template result<T>(buffer, Layout::template row<kRows>(r)), First::kWidth,
          [&](int c) { return sums_[c / 16][r][c % 16] * own; });
    });
  }

  // The bits of the power of two below the row's largest weight, within what can be inverted. Sums
  // that stay on the matrix units must leave room for the earlier tiles' weights too.
  JAX_OPS_DEVICE uint32_t exponent_of(int r) {
    struct Magnitude {
      float value;
      JAX_OPS_DEVICE void merge(const Magnitude& other) { value = ::fmax(value, other.value); }
    } chains[2] = {{0x1p-112f}, {kIsExact ? 0 : largest_[r] * factors_[r]}};
    unrolled<kTerms>([&](int term) {
      unrolled<kColumns>([&](int c) { chains[c % 2].merge({::fabs(weights_[term][r][c])}); });
    });
    chains[0].merge(chains[1]);
    largest_[r] = merge_row<Layout>(chains[0]).value;
    return min<uint32_t>(bit_cast<uint32_t>(largest_[r]) & 0x7f800000, 254 << 23);
  }

  JAX_OPS_DEVICE static void round(const float (&weights)[kColumns], float scale, Weights& rounded,
                                   int r) {
    unrolled<Weights::kWords>([&](int word) {
      if constexpr (kIsSame<typename First::Element, TensorFloat32>) {
        rounded.high[r][word] = Loop::round(weights[word]);
      } else {
        using Pair = Pack<typename First::Element, float, 2>;
        const auto scaled = Fragment<float, 2>{{weights[2 * word], weights[2 * word + 1]}} * scale;
        const Pair high = Pair::round(scaled);
        rounded.high[r][word] = high.words[0];
        if constexpr (kIsExact) rounded.low[r][word] = Pair::round(scaled - high.widen()).words[0];
      }
    });
  }

  float weights_[kTerms][kRows][kColumns];
  Weights rounded_[kTerms];
  float sums_[kParts][kRows][16] = {};
  float factors_[kRows], largest_[kRows], units_[kRows];
};

// Its terms have the weights from kFirst on. The formula's number kFactor multiplies a result that
// is rounded.
template <class Loop, int kBuffer, int kFirst, class Rounded, int kFactor, class... Values>
class WeightedSumSink : public SecondProduct<Loop, false, Values...> {
  using Work = typename Loop::Work;

 public:
  JAX_OPS_DEVICE explicit WeightedSumSink(const Work&) {}

  template <class Weights>
  JAX_OPS_DEVICE void add(const Work&, int r, int c, const Weights& weights, bool counts) {
    unrolled<sizeof...(Values)>(
        [&](int term) { this->set(term, r, c, counts ? weights.of[kFirst + term] : 0); });
  }

  template <class Tile>
  JAX_OPS_DEVICE void end_tile(const Work&, const Tile&) {}

  JAX_OPS_DEVICE void finish(const Work& work) const {
    this->template store_as<Rounded>(work, kBuffer, [&](int) { return work.number(kFactor); });
  }
};

}  // namespace jax_ops::pairs
