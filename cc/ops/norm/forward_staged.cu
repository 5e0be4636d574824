// The sweep of a norm that has dropout or a quantized result. It is apart, so that the plain
// sweep keeps its registers.
#include "gpu/vendor/vendor.h"
// The vendor header comes first.
#include "gpu/tile/dispatch.h"
#include "ops/norm/kernels.h"
#include "ops/norm/moments.h"
#include "ops/norm/stages.h"

namespace jax_ops::norm {

using namespace gpu;

template <class Variant>
JAX_OPS_KERNEL(vendor::kMaxBlockThreads)
void forward_staged(const JAX_OPS_IN_PLACE Forward norm, const TeamLayout layout) {
  using Tile = typename Variant::Tile;
  using Narrow = typename Variant::Narrow;
  using Wide = typename Variant::Wide;
  Team<Tile, false> team(norm.space, layout, norm.x);
  const Row<Tile> row = team.row(0);
  const auto with_parameter = [&](const RowView& view, auto use) {
    if (!view) return;
    team.template parameter<Edges::kWholePacks>(view).visit([&](const auto& typed) {
      unrolled<Tile::kPacks>([&](int pack) { use(pack, typed.load(row, pack).widen()); });
    });
  };

  const auto xs = team.template window<Narrow>(norm.x).stream(row);
  PerPack<Tile, typename Window<Tile, Wide>::Stored> total;
  if constexpr (std::is_same_v<Narrow, Wide>) total = xs;
  if (norm.residual) {
    const auto residuals = team.template window<Wide>(norm.residual).stream(row);
    const auto total_out = team.template window<Wide>(norm.total);
    const auto x_bias = team.template parameter<Edges::kWholePacks>(norm.x_bias);
    const Seed seed = team.template scalars<Seed>(norm.dropout.seeds).load(row);
    unrolled<Tile::kPacks>([&](int pack) {
      Values<Tile> x = xs[pack].widen();
      if (x_bias) x_bias.visit([&](const auto& typed) { x += typed.load(row, pack).widen(); });
      if (norm.dropout) x = dropped<Tile>(norm.dropout, seed, team.column(pack), x);
      total[pack] = total_out.round(row.has(pack) ? x + residuals[pack].widen() : Values<Tile>{});
      if (total_out) total_out.store(row, pack, total[pack]);
    });
  }

  const float inverse_width = norm.inverse_width.as<float>();
  const auto moments = measure<Variant, 1>(team, row, &total, norm.center, inverse_width)[0];
  const float inv_std =
      vendor::inverse_sqrt(moments.squares * inverse_width + norm.epsilon.as<float>());
  if (norm.mean) team.scalars(norm.mean).store(row, moments.mean);
  if (norm.inv_std) team.scalars(norm.inv_std).store(row, inv_std);

  auto y = PerPack<Tile>::generate(
      [&](int pack) { return (total[pack].widen() - moments.mean) * inv_std; });
  with_parameter(norm.weight, [&](int pack, Values<Tile> weight) {
    y[pack] *= weight + norm.weight_base.as<float>();
  });
  with_parameter(norm.bias, [&](int pack, Values<Tile> bias) { y[pack] += bias; });
  if (norm.y) {
    const auto y_out = team.template window<Narrow>(norm.y);
    unrolled<Tile::kPacks>([&](int pack) { y_out.store(row, pack, y[pack]); });
  }
  const Quantized& quantized = norm.quantized;
  if (!quantized) return;
  with_parameter(quantized.smooth, [&](int pack, Values<Tile> smooth) { y[pack] *= smooth; });
  const float scale = quantized.scale_for(team.merge(magnitude(row, y)).value);
  team.scalars(quantized.scales).store(row, scale);
  store_quantized(quantized, team.template window<uint8_t>(quantized.values), row, y, scale);
}

void launch_staged(const Forward& norm, const TeamPlan& plan, Stream stream) {
  visit_typed_tile<Edges::kWholePacks, kForwardPacks>(plan.tile, [&](auto variant) {
    vendor::launch(forward_staged<decltype(variant)>, plan.launch, stream, norm, plan.layout);
  });
}

}  // namespace jax_ops::norm
