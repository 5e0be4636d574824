// An RMS norm with no bias, straight to eight bits. Its result is x * weight times one number, so
// the pass that sums the squares also finds the largest magnitude, and the team meets once.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "gpu/tile/dispatch.h"
#include "gpu/tile/pipeline.h"
#include "gpu/tile/seldom.h"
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

// Products and quotients of two numbers between these are far from float32's limits.
constexpr float kSmall = 0x1p-50f, kLarge = 0x1p50f;

JAX_OPS_DEVICE bool is_moderate(float value) { return value >= kSmall && value <= kLarge; }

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

  // Multiplies by the parameters, and returns the largest of them.
  const auto weigh = [&](PerPack<Tile>& values, const Forward& call) {
    Largest largest{0};
    const auto by = [&](const RowView& view, float base) {
      if (!view) return;
      team.template parameter<Edges::kWholePacks>(view).visit([&](const auto& typed) {
        unrolled<Tile::kPacks>([&](int pack) {
          const auto parameter = typed.load(team.row(0), pack).widen() + base;
          values[pack] *= parameter, largest.merge(magnitude<Tile>(parameter));
        });
      });
    };
    by(call.weight, call.weight_base.as<float>()), by(call.quantized.smooth, 0);
    return largest.value;
  };
  auto factors = PerPack<Tile>::generate([](int) { return Values<Tile>{} + 1; });
  // A huge parameter makes every row extreme, even if the other cancels it.
  const Largest least{weigh(factors, norm) < 0x1p24f ? 0 : FLT_MAX};
  const float largest_code = quantized.largest_code(), inverse_code = 1 / largest_code;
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
    Extent extent{0, least};
    unrolled<Tile::kPacks>([&](int pack) {
      const auto own = total[pack].widen();
      weighted[pack] = own * factors[pack];
      extent.merge({(own * own).sum(), magnitude<Tile>(weighted[pack])});
    });
    extent = team.merge(extent);

    const float inv_std = vendor::inverse_sqrt(extent.squares * norm.inverse_width.as<float>() +
                                               norm.epsilon.as<float>());
    const float largest = extent.weighted.value;
    float scale = fmaxf(largest * inv_std * inverse_code, FLT_MIN);
    float to_code = largest_code * vendor::fast_reciprocal(fmaxf(largest, kSmall));

    // Near 0 and infinity the order of the products matters, so they are redone in the reference's.
    // Rows of zeros are too common for that. Products keep their subnormals, so a row that
    // underflowed to zeros has no normal result either.
    const bool is_zero = largest == 0 && inv_std < 0x1p24f;
    const bool is_extreme = !(is_zero || (is_moderate(largest) && is_moderate(inv_std)));
    if (vendor::any_lane(is_extreme)) {
      if (is_extreme) {
        unrolled<Tile::kPacks>([&](int pack) {
          total[pack].keep_packed();
          weighted[pack] = total[pack].widen() * inv_std;
        });
        weigh(weighted, seldom_read(vendor::first_argument(norm)));
      }
      const Largest normalized = team.merge(magnitude(row, weighted));
      if (is_extreme) scale = quantized.scale_for(normalized.value), to_code = 1 / scale;
    }

    scales.store(row, scale);
    quantized.visit_format([&](auto format) {
      unrolled<Tile::kPacks>(
          [&](int pack) { values.store(row, pack, codes<Tile>(format, weighted[pack], to_code)); });
    });
  }
}

void launch_quantized(const Forward& norm, const TeamPlan& plan, Stream stream) {
  visit_typed_tile<Edges::kWholePacks, kForwardPacks>(plan.tile, [&](auto variant) {
    vendor::launch(forward_quantized<decltype(variant)>, plan.launch, stream, norm, plan.layout);
  });
}

}  // namespace jax_ops::norm
