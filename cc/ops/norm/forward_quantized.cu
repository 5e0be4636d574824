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
  Largest weighted;

  JAX_OPS_DEVICE static Extent identity() { return {}; }

  JAX_OPS_DEVICE void merge(const Extent& other) {
    squares += other.squares, weighted.merge(other.weighted);
  }
};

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

  const auto weight = team.load_parameter(norm.weight, norm.weight_base.as<float>()) *
                      team.load_parameter(quantized.smooth, !quantized.smooth);
  auto total_out = team.template window<Wide>(norm.total);
  auto values = team.template window<uint8_t>(quantized.values);
  auto scales = team.scalars(quantized.scales);

  for (; walk.has_step(); advance(total_out, values, scales)) {
    const Step<Tile> step = walk.await();
    const Row<Tile>& row = step.row;
    const auto xs = x.load(step);
    PerPack<Tile, typename Window<Tile, Wide>::Stored> total;
    if constexpr (std::is_same_v<Narrow, Wide>) total = xs;
    if (residual) {
      const auto residuals = residual.load(step);
      unrolled<Tile::kPacks>([&](int pack) {
        total[pack] = total_out.round(xs[pack].widen() + residuals[pack].widen());
        if (total_out) total_out.store(row, pack, total[pack]);
      });
    }
    walk.release(x, residual);

    PerPack<Tile> weighted;
    Extent extent{};
    unrolled<Tile::kPacks>([&](int pack) {
      const auto own = total[pack].widen();
      weighted[pack] = own * weight[pack];
      extent.merge({(own * own).sum(), magnitude<Tile>(weighted[pack])});
    });
    extent = team.merge(extent);

    const float inv_std = vendor::inverse_sqrt(extent.squares * norm.inverse_width.as<float>() +
                                               norm.epsilon.as<float>());
    const float scale = quantized.scale_for(extent.weighted.value * inv_std), inverse = 1 / scale;
    scales.store(row, scale);
    quantized.visit_format([&](auto format) {
      unrolled<Tile::kPacks>([&](int pack) {
        // inv_std / scale could overflow.
        values.store(row, pack, codes<Tile>(format, weighted[pack] * inv_std, inverse));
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
