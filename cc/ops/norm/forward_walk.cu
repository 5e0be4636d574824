// The norms of any call. A team holds the parameters in registers and walks many rows, which pays
// where they are costly to load: in rows that are not whole packs, or too wide for the cache.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "gpu/tile/dispatch.h"
#include "gpu/tile/pipeline.h"
#include "gpu/tile/seldom.h"
#include "gpu/tile/two_pass.h"
#include "ops/norm/kernels.h"
#include "ops/norm/moments.h"
#include "ops/norm/stages.h"

namespace jax_ops::norm {

using namespace gpu;

template <class Variant>
JAX_OPS_KERNEL(vendor::kMaxWalkThreads)
void forward_walk(const JAX_OPS_IN_PLACE Forward norm, const TeamLayout layout,
                  const JAX_OPS_IN_PLACE Split split) {
  using Tile = typename Variant::Tile;
  using Narrow = typename Variant::Narrow;
  using Wide = typename Variant::Wide;
  using Acc = typename Tile::Acc;
  Team<Tile> team(norm.space, layout, norm.x);
  Walk<Tile> walk(team);
  auto x = walk.template input<Narrow>(norm.x);
  auto residual = walk.template input<Wide>(norm.residual);
  walk.start(x, residual);

  const auto weight = team.load_parameter(norm.weight, norm.weight_base.as<Acc>());
  const auto bias = team.load_parameter(norm.bias, 0);
  const auto x_bias = Variant::kIsGeneral ? team.load_parameter(norm.x_bias, 0) : PerPack<Tile>{};
  auto y_out = team.template window<Narrow>(norm.y);
  auto total_out = team.template window<Wide>(norm.total);
  // The general kernel has no scalar registers to spare, so its stages find their places anew.
  const Forward& constants = Variant::kIsGeneral ? seldom_read(vendor::first_argument(norm)) : norm;
  auto mean_out = team.scalars(norm.mean), inv_std_out = team.scalars(norm.inv_std);
  auto partials = team.template partials<Moments<Acc>>(split);
  const Acc inverse_count = 1 / team.count();

  const Pass pass = Variant::kMayTakeTwoPasses ? split.pass : Pass::kOnly;

  for (; walk.has_step(); advance(y_out, total_out, mean_out, inv_std_out, partials)) {
    const Step<Tile> step = walk.await();
    const Row<Tile>& row = step.row;
    const auto xs = x.load(step);
    PerPack<Tile, typename Window<Tile, Wide>::Stored> total;
    if constexpr (std::is_same_v<Narrow, Wide>) total = xs;
    if (residual) {
      const auto residuals = residual.load(step);
      unrolled<Tile::kPacks>([&](int pack) {
        auto biased = Variant::kIsGeneral ? xs[pack].widen() + x_bias[pack] : xs[pack].widen();
        if (const Dropout& dropout = vendor::first_argument(norm).dropout;
            Variant::kIsGeneral && dropout) {
          const Place<Tile> anew(seldom_read(vendor::first_argument(norm)).space, layout, norm.x);
          const Seed seed =
              at_step(anew.template scalars<Seed>(seldom_read(dropout.seeds)), step.number)
                  .load(row);
          biased = dropped(seldom_read(dropout),
                           draw_kept<Tile>(seldom_read(dropout), seed, team.column(pack)), biased);
        }
        total[pack] = total_out.round(biased + residuals[pack].widen());
        if (total_out) total_out.store(row, pack, total[pack]);
      });
    }
    walk.release(x, residual);

    const Moments<Acc> moments =
        pass == Pass::kApply
            ? partials.load(row)
            : measure<Variant, 1>(team, row, &total, norm.center, inverse_count)[0];
    if (pass == Pass::kMeasure) {
      partials.store(row, moments);
      continue;
    }
    const Acc inv_std = vendor::inverse_sqrt(moments.squares * constants.inverse_width.as<Acc>() +
                                             constants.epsilon.as<Acc>());
    mean_out.store(row, moments.mean);
    inv_std_out.store(row, inv_std);
    const auto y = [&](int pack) {
      total[pack].keep_packed();
      return (total[pack].widen() - moments.mean) * inv_std * weight[pack] + bias[pack];
    };
    if (y_out) unrolled<Tile::kPacks>([&](int pack) { y_out.store(row, pack, y(pack)); });
    if constexpr (Variant::kIsGeneral) {
      if (!vendor::first_argument(norm).quantized) continue;
      const Forward& call = seldom_read(vendor::first_argument(norm));
      const Quantized& quantized = call.quantized;
      const Place<Tile> anew(call.space, layout, call.x);
      const auto smoothed =
          PerPack<Tile>::generate(y) * anew.load_parameter(quantized.smooth, !quantized.smooth);
      const auto magnitudes =
          at_step(anew.template partials<Largest>(call.magnitudes), step.number);
      const Largest largest = call.magnitudes.pass == Pass::kApply
                                  ? magnitudes.load(row)
                                  : team.merge(magnitude(row, smoothed));
      if (call.magnitudes.pass == Pass::kMeasure) {
        magnitudes.store(row, largest);
        continue;
      }
      const float scale = quantized.scale_for(largest.value);
      at_step(anew.template scalars<float>(quantized.scales), step.number).store(row, scale);
      const auto values = at_step(anew.template window<uint8_t>(quantized.values), step.number);
      if (!values) continue;
      quantized.visit_format([&](auto format) {
        unrolled<Tile::kPacks>([&](int pack) {
          values.store(row, pack, codes<Tile>(format, smoothed[pack], 1 / scale));
        });
      });
    }
  }
}

void launch_walk(const Forward& norm, const TeamPlan& plan, Stream stream) {
  visit_tile<kForwardPacks>(plan.tile, [&](auto variant) {
    using Parts = Moments<typename decltype(variant)::Tile::Acc>;
    const auto kernel = forward_walk<decltype(variant)>;
    const RowSpace& space = norm.space;
    Forward measuring = norm, applying = norm;
    measuring.total.data = nullptr;
    const bool takes_a_third = norm.quantized && plan.takes_two_passes();
    char* magnitudes =
        norm.workspace + space.groups * space.rows * plan.layout.segments.value * sizeof(Parts);
    if (takes_a_third)
      applying.magnitudes = {Pass::kMeasure, segment_partials<Largest>(space, plan, magnitudes)};
    launch_rows<Parts>(kernel, measuring, applying, plan, norm.workspace, stream);
    if (!takes_a_third) return;
    launch_merge<Largest>(space, plan, magnitudes, stream);
    measuring.magnitudes = {Pass::kApply, applying.magnitudes.partials};
    vendor::launch(kernel, plan.launch, stream, measuring, plan.layout,
                   Split{Pass::kApply, segment_partials<Parts>(space, plan, norm.workspace)});
  });
}

}  // namespace jax_ops::norm
