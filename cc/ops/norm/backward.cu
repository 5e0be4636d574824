// The norms' gradients. Each team sums the parameters' gradients over its rows in registers, and
// a second kernel adds the teams' sums, so there are no atomics and the bits never change.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "gpu/tile/dispatch.h"
#include "gpu/tile/pipeline.h"
#include "gpu/tile/seldom.h"
#include "gpu/tile/sum_slots.h"
#include "gpu/tile/two_pass.h"
#include "ops/norm/kernels.h"
#include "ops/norm/stages.h"

namespace jax_ops::norm {

using namespace gpu;

// Larger tiles have no registers for the gradient of `x_bias`.
template <class Variant, bool kStaged>
constexpr bool kMayHaveXBias =
    kStaged && (Variant::kIsGeneral ||
                Variant::Tile::kPacks <= kXBiasBackwardPacks.of(sizeof(typename Variant::Wide)));

template <class Variant>
constexpr bool kDrifts = Variant::kIsGeneral || shows_drift(sizeof(typename Variant::Wide));

// Of g, of g * (total - mean), and perhaps of z.
template <class Variant>
using RowSums = Sums<typename Variant::Tile::Acc, 2 + kDrifts<Variant>>;

template <class Team, class Acc, int kCount>
JAX_OPS_DEVICE Sums<Acc, kCount> merge_sums(Team& team, const Sums<Acc, kCount>& sums) {
  if constexpr (sizeof(sums) <= kMaxReducerBytes) {
    return team.merge(sums);
  } else {
    const auto pair = team.merge(Sums<Acc, 2>{sums.of[0], sums.of[1]});
    return {pair.of[0], pair.of[1], team.merge(Sums<Acc, 1>{sums.of[2]}).of[0]};
  }
}

// kStaged says whether the call may have dropout or `x_bias`.
template <class Variant, bool kStaged>
JAX_OPS_KERNEL(vendor::kMaxWalkThreads)
void backward(const JAX_OPS_IN_PLACE Backward norm, const TeamLayout layout,
              const JAX_OPS_IN_PLACE Split split) {
  using Tile = typename Variant::Tile;
  using Narrow = typename Variant::Narrow;
  using Wide = typename Variant::Wide;
  using Acc = typename Tile::Acc;
  constexpr bool kGeneral = Variant::kIsGeneral,
                 kTwoResults = kStaged || !std::is_same_v<Narrow, Wide>;
  Team<Tile> team(norm.space, layout, norm.total);
  Walk<Tile> walk(team);
  auto totals = walk.template input<Wide>(norm.total);
  auto d_ys = walk.template input<Narrow>(norm.d_y);
  auto d_totals = walk.template input<Wide>(norm.d_total);
  walk.start(totals, d_ys, d_totals);

  auto means = team.scalars(norm.mean), inv_stds = team.scalars(norm.inv_std);
  Acc next_mean = means.load(team.row(0)), next_inv_std = inv_stds.load(team.row(0));
  auto seeds = team.template scalars<Seed>(norm.dropout.seeds);
  Seed seed = kStaged ? seeds.load(team.row(0)) : Seed{};
  const auto weight = team.load_parameter(norm.weight, norm.weight_base.as<Acc>());
  auto d_means = team.scalars(norm.d_mean), d_inv_stds = team.scalars(norm.d_inv_std);
  auto d_x_out = team.template window<Narrow>(norm.d_x);
  auto d_residual_out = team.template window<Wide>(norm.d_residual);
  auto partials = team.template partials<RowSums<Variant>>(split);
  PerPack<Tile> d_weight{}, d_bias{}, d_x_bias{};

  const Pass pass = Variant::kMayTakeTwoPasses ? split.pass : Pass::kOnly;

  for (; walk.has_step(); advance(d_x_out, d_residual_out, d_means, d_inv_stds, partials)) {
    const Acc mean = next_mean,
              inv_std = next_inv_std;  // Loaded a step ahead, to hide the latency.
    advance(means, inv_stds);
    next_mean = means.load(walk.next_row()), next_inv_std = inv_stds.load(walk.next_row());

    const Step<Tile> step = walk.await();
    const Row<Tile>& row = step.row;
    auto total = totals.load(step);
    const auto d_y = !kGeneral || d_ys ? d_ys.load(step) : decltype(d_ys.load(step)){};

    const auto centered = [&](int pack) { return total[pack].widen() - mean; };
    // inv_std goes with d_y, which is 0 where no element is. There, -mean * inv_std could overflow.
    PerPack<Tile> g;
    RowSums<Variant> sums{};
    unrolled<Tile::kPacks>([&](int pack) {
      const auto scaled = d_y[pack].widen() * inv_std;
      g[pack] = scaled * weight[pack];
      d_weight[pack] += scaled * centered(pack);
      d_bias[pack] += d_y[pack].widen();
      sums.of[0] += g[pack].sum(), sums.of[1] += (g[pack] * centered(pack)).sum();
      if constexpr (kDrifts<Variant>)
        sums.of[2] += row.has(pack) ? row.masked(pack, centered(pack) * inv_std).sum() : 0;
    });
    sums = pass == Pass::kApply ? partials.load(row) : merge_sums(team, sums);

    if (pass == Pass::kMeasure) {
      partials.store(row, sums);
    } else {
      auto along = Projection<Acc>::of(norm, sums.of[0], sums.of[1], inv_std,
                                       kGeneral ? d_means.load(row) : 0,
                                       kGeneral ? d_inv_stds.load(row) : 0);
      if constexpr (kDrifts<Variant>) along.remove_drift(norm, sums.of[0], sums.of[2]);
      auto d_x = PerPack<Tile>::generate([&](int pack) {
        // Dropout needs the registers that would keep the centered values.
        if (kStaged && Tile::kElements > 8) total[pack].keep_packed();
        return g[pack] - along.constant - centered(pack) * (inv_std * along.slope);
      });
      if (d_totals) {
        const auto d_total = d_totals.load(step);
        unrolled<Tile::kPacks>([&](int pack) { d_x[pack] += d_total[pack].widen(); });
      }
      unrolled<Tile::kPacks>([&](int pack) {
        if (kTwoResults && d_residual_out) d_residual_out.store(row, pack, d_x[pack]);
        if (const Dropout& dropout = vendor::first_argument(norm).dropout; kStaged && dropout) {
          const uint32_t kept = draw_kept<Tile>(seldom_read(dropout), seed, team.column(pack));
          d_x[pack] = dropped(seldom_read(dropout), kept, d_x[pack]);
        }
        if (d_x_out) d_x_out.store(row, pack, d_x[pack]);
        if (kMayHaveXBias<Variant, kStaged> && row.has(pack)) d_x_bias[pack] += d_x[pack];
      });
    }
    if (kStaged) seeds.advance(), seed = seeds.load(walk.next_row());
    walk.release(totals, d_ys, d_totals);
  }

  if (pass == Pass::kMeasure) return;
  // Dropout keeps the thread's column in registers anyway.
  const Place<Tile> place =
      kStaged ? team : Place<Tile>(norm.space, layout, norm.total, thread_index_anew());
  place.store_parameter(norm.d_weight, d_weight);
  place.store_parameter(norm.d_bias, d_bias);
  if (kMayHaveXBias<Variant, kStaged>) place.store_parameter(norm.d_x_bias, d_x_bias);
}

void launch(Backward norm, const TeamPlan& plan, Stream stream) {
  const auto run = [&](auto variant, auto kernel) {
    using Acc = typename decltype(variant)::Tile::Acc;
    const RowSpace& space = norm.space;
    const int64_t slots = plan.layout.slots.value;
    char* partials =
        norm.workspace + split_bytes(space.groups, space.rows, space.width, sizeof(Acc));
    const SlotSums sums = slots > 1 ? redirect_gradients(norm, partials, slots) : SlotSums{};
    Backward measuring = norm;
    measuring.d_total = {};
    launch_rows<RowSums<decltype(variant)>>(kernel, measuring, norm, plan, norm.workspace, stream);
    if (sums.count > 0) launch_sum_slots<Acc>(space, sums, slots, stream);
  };
  if (norm.has_stages() && !plan.tile.is_general()) {
    return visit_typed_tile<Edges::kWholePacks, kBackwardPacks>(
        plan.tile, [&](auto variant) { run(variant, backward<decltype(variant), true>); });
  }
  visit_tile<kBackwardPacks>(plan.tile, [&](auto variant) {
    run(variant, backward<decltype(variant), decltype(variant)::kIsGeneral>);
  });
}

}  // namespace jax_ops::norm
