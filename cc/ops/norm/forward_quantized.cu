// An RMS norm with no bias, straight to eight bits. Its result is x * weight times one number, so
// the pass that sums the squares also finds the largest magnitude, and the team meets only once.
#include "gpu/vendor/vendor.h"
// The vendor header comes first.
#include "gpu/tile/dispatch.h"
#include "gpu/tile/pipeline.h"
#include "ops/norm/kernels.h"
#include "ops/norm/stages.h"

namespace jax_ops::norm {

using namespace gpu;

struct alignas(8) Extent {
  float squares;
  Largest weighted;  // A magnitude.

  JAX_OPS_DEVICE static Extent identity() { return {}; }

  JAX_OPS_DEVICE void merge(const Extent& other) {
    squares += other.squares, weighted.merge(other.weighted);
  }
};

// A power of two that brings the weights down to 1, so that x * weight does not overflow before it
// is normalized. It stops at 2^63, since it multiplies inv_std.
JAX_OPS_DEVICE float unit_for(float largest_weight) {
  const uint32_t bits = bit_cast<uint32_t>(fminf(fmaxf(largest_weight, 1), 0x1p63f));
  return bit_cast<float>((bits + 0x7fffff) & 0x7f800000);
}

template <class Variant>
JAX_OPS_KERNEL(vendor::kMaxWalkThreads)
void forward_quantized(const JAX_OPS_IN_PLACE Forward norm, const TeamLayout layout) {
  using Tile = typename Variant::Tile;
  using Narrow = typename Variant::Narrow;
  using Wide = typename Variant::Wide;
  const Quantized& quantized = norm.quantized;
  Team<Tile> team(norm.space, layout, norm.x);
  Walk<Tile> walk(team);
  auto x = walk.template input<Narrow>(norm.x);
  auto residual = walk.template input<Wide>(norm.residual);
  walk.start(x, residual);

  auto weight = team.load_parameter(norm.weight, norm.weight_base.as<float>()) *
                team.load_parameter(quantized.smooth, quantized.smooth ? 0 : 1);
  const float unit = unit_for(team.merge(magnitude(team.row(0), weight)).value);
  unrolled<Tile::kPacks>([&](int pack) { weight[pack] = weight[pack] * (1 / unit); });
  auto total_out = team.template window<Wide>(norm.total);
  auto values = team.template window<uint8_t>(quantized.values);
  auto scales = team.scalars(quantized.scales);

  for (; walk.has_step(); advance(total_out, values, scales)) {
    const Step<Tile> step = walk.await();
    const Row<Tile>& row = step.row;
    const auto xs = x.load(step);
    PerPack<Tile, typename Window<Tile, Wide>::Stored> total;
    if constexpr (std::is_same_v<Narrow, Wide>) total = xs;  // Two types mean a residual.
    if (residual) {
      const auto residuals = residual.load(step);
      unrolled<Tile::kPacks>([&](int pack) {
        total[pack] = total_out.round(xs[pack].widen() + residuals[pack].widen());
        if (total_out) total_out.store(row, pack, total[pack]);
      });
    }
    walk.release(x, residual);

    PerPack<Tile> weighted;  // Packs past the row's end are 0.
    Extent extent{};
    unrolled<Tile::kPacks>([&](int pack) {
      const auto own = total[pack].widen();
      weighted[pack] = own * weight[pack];
      extent.merge({(own * own).sum(), magnitude<Tile>(weighted[pack])});
    });
    extent = team.merge(extent);

    const float inv_std = vendor::inverse_sqrt(extent.squares * norm.inverse_width.as<float>() +
                                               norm.epsilon.as<float>());
    const float factor = inv_std * unit;
    const float scale = quantized.scale_for(extent.weighted.value * factor), inverse = 1 / scale;
    scales.store(row, scale);
    quantized.visit_format([&](auto format) {
      unrolled<Tile::kPacks>([&](int pack) {
        // factor / scale could overflow.
        values.store(row, pack, codes<Tile>(format, weighted[pack] * factor, inverse));
      });
    });
  }
}

void launch_quantized(const Forward& norm, const TeamPlan& plan, Stream stream) {
  visit_typed_tile<Edges::kWholePacks, kForwardPacks>(plan.tile, [&](auto variant) {
    vendor::launch(forward_quantized<decltype(variant)>, plan.launch, stream, norm, plan.layout);
  });
}

}  // namespace jax_ops::norm
