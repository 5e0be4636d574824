// The sum of the weights times the columns' vectors, on the matrix units. The weights go from the
// registers of the first product straight into the second.
#pragma once

#include "gpu/device/matrix.h"
#include "gpu/device/scalar_math.h"
#include "ops/pairs/device/products.h"

namespace jax_ops::pairs {

template <class Loop, class Values>
class SecondProduct {
  static constexpr int kRows = Loop::kRows, kColumns = Loop::kColumns;
  using Layout = typename Loop::Layout;
  using Pair = Pack<typename Values::Element, float, 2>;

 public:
  JAX_OPS_DEVICE void add(Loop& loop, const float (&weights)[kRows][kColumns]) {
    Halves<kRows, kColumns> halves;
    if constexpr (kIsSame<typename Values::Element, BFloat16>) {
      unrolled<kRows>([&](int r) { split(weights[r], 1, halves, r); });
      unrolled<Values::kParts>(
          [&](int part) { loop.multiply(Values{}, halves, sums_[part], true); });
    } else {
      // float16 has little range, so each row's weights are scaled to fill it. Each tile's product
      // is then added on the FMA units, which also round where the matrix units would truncate.
      float units[kRows];
      unrolled<kRows>([&](int r) {
        const uint32_t exponent = exponent_of(weights[r]);
        units[r] = bit_cast<float>(exponent - (14 << 23));
        split(weights[r], bit_cast<float>(((2 * 127 + 14) << 23) - exponent), halves, r);
      });
      unrolled<Values::kParts>([&](int part) {
        float own[kRows][16];
        loop.multiply(Values{}, halves, own, false);
        unrolled<kRows>([&](int r) {
          unrolled<16>([&](int c) { sums_[part][r][c] += own[r][c] * units[r]; });
        });
      });
    }
  }

  JAX_OPS_DEVICE void scale(int r, float factor) {
    unrolled<Values::kParts>(
        [&](int part) { unrolled<16>([&](int c) { sums_[part][r][c] *= factor; }); });
  }

  // A result that is whole, having one split, is multiplied by `factor(r)` and rounded to
  // `Rounded`.
  template <class Rounded, class Factor>
  JAX_OPS_DEVICE void store(const typename Loop::Work& work, int buffer, Factor factor) const {
    if (kIsSame<Rounded, float> || work.arguments.splits > 1)
      return store_as<float>(work, buffer, [](int) { return 1.f; });
    store_as<Rounded>(work, buffer, factor);
  }

 private:
  template <class T, class Factor>
  JAX_OPS_DEVICE void store_as(const typename Loop::Work& work, int buffer, Factor factor) const {
    constexpr int kAtOnce = Values::kWidth % 2 ? 1 : 2;
    unrolled<kRows>([&](int r) {
      T* const to = work.template result<T>(buffer, Layout::template row<kRows>(r));
      if (!to) return;
      const float own = factor(r);
      unrolled<Values::kParts * 16 / kAtOnce>([&](int step) {
        const int part = step * kAtOnce / 16, c = step * kAtOnce % 16;
        const int least = part * kBoxElements + Layout::offset(c),
                  place = least + Layout::first_column();
        if (least >= Values::kWidth || (least + 16 > Values::kWidth && place >= Values::kWidth))
          return;
        const float* sums = &sums_[part][r][c];
        if constexpr (kAtOnce == 1) {
          to[place] = narrow<T>(sums[0] * own);
        } else {
          Pack<T, float, 2>::round({sums[0] * own, sums[1] * own})
              .store(reinterpret_cast<char*>(to + place));
        }
      });
    });
  }

  // The bits of the power of two below the row's largest weight, within what can be inverted.
  JAX_OPS_DEVICE static uint32_t exponent_of(const float (&weights)[kColumns]) {
    struct Magnitude {
      float value;
      JAX_OPS_DEVICE void merge(const Magnitude& other) { value = ::fmax(value, other.value); }
    } chains[2] = {{0x1p-112f}, {0}};
    unrolled<kColumns>([&](int c) { chains[c % 2].merge({::fabs(weights[c])}); });
    chains[0].merge(chains[1]);
    const uint32_t bits = bit_cast<uint32_t>(merge_row<Layout>(chains[0]).value);
    return min<uint32_t>(bits & 0x7f800000, 254 << 23);
  }

  JAX_OPS_DEVICE static void split(const float (&weights)[kColumns], float scale,
                                   Halves<kRows, kColumns>& halves, int r) {
    unrolled<kColumns / 2>([&](int two) {
      const auto scaled = Fragment<float, 2>{{weights[2 * two], weights[2 * two + 1]}} * scale;
      const Pair high = Pair::round(scaled);
      halves.high[r][two] = high.words[0];
      if constexpr (Values::kPieces == 2)
        halves.low[r][two] = Pair::round(scaled - high.widen()).words[0];
    });
  }

  float sums_[Values::kParts][kRows][16] = {};
};

// The formula's number kFactor multiplies a result that is rounded.
template <class Loop, int kBuffer, int kWeight, class Values, class Rounded, int kFactor>
class WeightedSumSink {
  using Work = typename Loop::Work;

 public:
  JAX_OPS_DEVICE explicit WeightedSumSink(const Work&) {}

  JAX_OPS_DEVICE void add(int r, int c, const float* weights, bool counts) {
    weights_[r][c] = counts ? weights[kWeight] : 0;
  }

  template <class Tile>
  JAX_OPS_DEVICE void end_tile(Loop& loop, const Work&, const Tile&) {
    product_.add(loop, weights_);
  }

  JAX_OPS_DEVICE void finish(const Work& work) const {
    product_.template store<Rounded>(work, kBuffer, [&](int) { return work.number(kFactor); });
  }

 private:
  float weights_[Loop::kRows][Loop::kColumns];
  SecondProduct<Loop, Values> product_;
};

}  // namespace jax_ops::pairs
