// The norms of most calls: a team loads its rows, normalizes them and ends.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "gpu/tile/dispatch.h"
#include "ops/norm/kernels.h"
#include "ops/norm/moments.h"

namespace jax_ops::norm {

using namespace gpu;

template <class Variant, class Parameter, bool kAdds>
JAX_OPS_KERNEL(vendor::kMaxBlockThreads)
void forward_sweep(const JAX_OPS_IN_PLACE Forward norm, const TeamLayout layout) {
  using Tile = typename Variant::Tile;
  using Narrow = typename Variant::Narrow;
  using Wide = typename Variant::Wide;
  using Total = typename Window<Tile, Wide>::Stored;
  constexpr int kRows = sweep_rows(kAdds);
  Team<Tile, false> team(norm.space, layout, norm.x);
  const Row<Tile> columns = team.row(0);

  PerPack<Tile, Total> totals[kRows];
  auto x = team.template window<Narrow>(norm.x);
  if constexpr (kAdds) {
    const auto xs = x.stream(columns);
    const auto residuals = team.template window<Wide>(norm.residual).stream(columns);
    const auto add = [&](auto biased) {
      unrolled<Tile::kPacks>([&](int pack) {
        totals[0][pack] = Total::round(biased(pack, xs[pack].widen()) + residuals[pack].widen());
      });
    };
    if (norm.x_bias) {
      team.template parameter<Edges::kWholePacks>(norm.x_bias).visit([&](const auto& x_bias) {
        add([&](int pack, const Values<Tile>& x) {
          return x + x_bias.load(columns, pack).widen();
        });
      });
    } else {
      add([](int, const Values<Tile>& x) { return x; });
    }
    // Found only now, since the sum needs all the registers.
    if (const auto total_out = team.template window<Wide>(norm.total))
      unrolled<Tile::kPacks>([&](int pack) { total_out.store(columns, pack, totals[0][pack]); });
  } else {
    unrolled<kRows>([&](int r) { totals[r] = x.stream(team.row(r)), x.advance(); });
  }

  const float inverse_width = norm.inverse_width.as<float>();
  const auto moments = measure<Variant, kRows>(team, columns, totals, norm.center, inverse_width);
  const auto inv_std = Fragment<float, kRows>::generate([&](int r) {
    return vendor::inverse_sqrt(moments[r].squares * inverse_width + norm.epsilon.as<float>());
  });

  if (norm.mean || norm.inv_std) {
    auto mean_out = team.scalars(norm.mean), inv_std_out = team.scalars(norm.inv_std);
    unrolled<kRows>([&](int r) {
      mean_out.store(team.row(r), moments[r].mean);
      inv_std_out.store(team.row(r), inv_std[r]);
      advance(mean_out, inv_std_out);
    });
  }

  if (!norm.y) return;
  const auto weights = team.template window<Parameter>(norm.weight);
  const auto biases = team.template window<Parameter>(norm.bias);
  const auto y_out = team.template window<Narrow>(norm.y);
  bool has_row[kRows];  // Found once, or the team's place stays in registers.
  unrolled<kRows>([&](int r) { has_row[r] = r == 0 || team.row(r).elements; });
  // The parameters come from the cache, a pack at a time.
  unrolled<Tile::kPacks>([&](int pack) {
    if (!columns.has(pack)) return;
    const auto weight = weights.load_or_zero(pack).widen() + norm.weight_base.as<float>();
    const auto bias = biases.load_or_zero(pack).widen();
    auto y = y_out;
    unrolled<kRows>([&](int r) {
      totals[r][pack].keep_packed();
      const auto z = (totals[r][pack].widen() - moments[r].mean) * inv_std[r];
      if (has_row[r]) y.store(columns, pack, z * weight + bias);
      y.advance();
    });
  });
}

void launch_sweep(const Forward& norm, const TeamPlan& plan, Stream stream) {
  visit_typed_tile<Edges::kWholePacks, kForwardPacks>(plan.tile, [&](auto variant) {
    using Variant = decltype(variant);
    using Narrow = typename Variant::Narrow;
    const auto run = [&](auto parameter) {
      auto kernel = forward_sweep<Variant, decltype(parameter), true>;
      if constexpr (std::is_same_v<Narrow, typename Variant::Wide>) {
        if (!norm.residual) kernel = forward_sweep<Variant, decltype(parameter), false>;
      }
      vendor::launch(kernel, plan.launch, stream, norm, plan.layout);
    };
    norm.parameter_dtype() == DType::kFloat32 ? run(float{}) : run(Narrow{});
  });
}

}  // namespace jax_ops::norm
