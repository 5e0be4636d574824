// The softmax of any call, and its gradient, on the walking teams that the norms use.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "gpu/device/scalar_math.h"
#include "gpu/tile/dispatch.h"
#include "gpu/tile/mask.h"
#include "gpu/tile/pipeline.h"
#include "gpu/tile/two_pass.h"
#include "ops/reduce/kernels.h"

namespace jax_ops::reduce {

using namespace gpu;

// The elements of a row that the mask keeps.
template <class Tile>
JAX_OPS_DEVICE Row<Tile> kept_of(const Row<Tile>& row, const Window<Tile, uint8_t>& where) {
  if (!where) return row;
  Row<Tile> kept{0};
  JAX_OPS_ROLLED
  for (int pack = 0; pack < Tile::kPacks; ++pack)
    kept.elements |= true_among<Tile::kPack>(row.mask(pack), where.address(pack))
                     << pack * Tile::kPack;
  return kept;
}

template <class Tile>
JAX_OPS_DEVICE void replace_others(PerPack<Tile>& values, Row<Tile> kept,
                                   typename Tile::Acc other) {
  vendor::obscure(kept.elements);
  unrolled<Tile::kPacks>([&](int pack) {
    if (kept.mask(pack) == Row<Tile>::kWhole) return;
    unrolled<Tile::kPack>(
        [&](int i) { values[pack][i] = kept.mask(pack) >> i & 1 ? values[pack][i] : other; });
  });
}

template <class Variant>
JAX_OPS_KERNEL(vendor::kMaxWalkThreads)
void softmax_walk(const JAX_OPS_IN_PLACE Softmax softmax, const TeamLayout layout,
                  const JAX_OPS_IN_PLACE Split split) {
  using Tile = typename Variant::Tile;
  using T = typename Variant::Wide;
  using Acc = typename Tile::Acc;
  using Math = ScalarMath<Acc>;
  Team<Tile> team(softmax.space, layout, softmax.x);
  Walk<Tile> walk(team);
  auto x = walk.template input<T>(softmax.x);
  walk.start(x);
  auto where = team.template window<uint8_t>(softmax.where);
  auto y = team.template window<T>(softmax.y);
  auto levels = team.scalars(softmax.level), log_sums = team.scalars(softmax.log_sum);
  auto partials = team.template partials<LogSumExp<Math>>(split);
  const Pass pass = Variant::kMayTakeTwoPasses ? split.pass : Pass::kOnly;

  for (; walk.has_step(); advance(where, y, levels, log_sums, partials)) {
    const Step<Tile> step = walk.await();
    const Row<Tile>& row = step.row;
    const auto packs = x.load(step);
    walk.release(x);
    const Row<Tile> kept = kept_of(row, where);
    auto values = PerPack<Tile>::generate([&](int pack) { return packs[pack].widen(); });
    const auto each = [&](auto use) {
      unrolled<Tile::kElements>([&](int i) { use(values[i / Tile::kPack][i % Tile::kPack], i); });
    };
    replace_others(values, kept, -Math::kInfinity);

    // A thread takes its exponentials at its own level, so the team meets once and each is worked
    // out once.
    Acc tops[2] = {-Math::kLargest, -Math::kLargest}, sums[2] = {};
    each([&](Acc own, int i) { tops[i % 2] = fmax(tops[i % 2], own); });
    const Acc own_level = fmin(fmax(tops[0], tops[1]), Math::kLargest);
    if (softmax.is_log) {
      each([&](Acc own, int i) { sums[i % 2] += Math::exp(own - own_level); });
    } else {
      each([&](Acc& own, int i) { sums[i % 2] += own = Math::exp(own - own_level); });
    }
    const auto whole = pass == Pass::kApply
                           ? partials.load(row)
                           : team.merge(LogSumExp<Math>{own_level, sums[0] + sums[1]});
    if (pass == Pass::kMeasure) {
      partials.store(row, whole);
      continue;
    }

    const Acc sum = whole.sum + 0 * whole.sum;  // An infinite element spoils its whole row.
    Acc log_sum = 0;
    if (softmax.is_log) {
      log_sum = Math::log(sum);
      each([&](Acc& own, int) { own = (own - whole.level) - log_sum; });
    } else {
      const Acc factor = Math::divide(Math::exp(own_level - whole.level), sum);
      each([&](Acc& own, int) { own *= factor; });
    }
    if (softmax.where) replace_others(values, kept, softmax.is_log ? -Math::kInfinity : 0);
    levels.store(row, whole.level), log_sums.store(row, log_sum);
    if (y) unrolled<Tile::kPacks>([&](int pack) { y.store(row, pack, values[pack]); });
  }
}

// With p the softmax: d_x = p * (d_y - Σ p * d_y), or for a log-softmax d_y - p * Σ d_y.
template <class Variant>
JAX_OPS_KERNEL(vendor::kMaxWalkThreads)
void softmax_backward(const JAX_OPS_IN_PLACE Softmax softmax, const TeamLayout layout,
                      const JAX_OPS_IN_PLACE Split split) {
  using Tile = typename Variant::Tile;
  using T = typename Variant::Wide;
  using Acc = typename Tile::Acc;
  Team<Tile> team(softmax.space, layout, softmax.x);
  Walk<Tile> walk(team);
  auto xs = walk.template input<T>(softmax.x), d_ys = walk.template input<T>(softmax.d_y);
  walk.start(xs, d_ys);
  auto where = team.template window<uint8_t>(softmax.where);
  auto d_x_out = team.template window<T>(softmax.d_x);
  auto levels = team.scalars(softmax.level), log_sums = team.scalars(softmax.log_sum);
  auto partials = team.template partials<Sums<Acc, 1>>(split);
  const Pass pass = Variant::kMayTakeTwoPasses ? split.pass : Pass::kOnly;

  for (; walk.has_step(); advance(where, d_x_out, levels, log_sums, partials)) {
    const Step<Tile> step = walk.await();
    const Row<Tile>& row = step.row;
    const Acc level = levels.load(row), log_sum = log_sums.load(row);
    const auto x = xs.load(step), given = d_ys.load(step);
    walk.release(xs, d_ys);
    const Row<Tile> kept = kept_of(row, where);
    auto d = PerPack<Tile>::generate([&](int pack) { return given[pack].widen(); });
    if (where) replace_others(d, kept, 0);

    Sums<Acc, 1> sum{};
    unrolled<Tile::kPacks>([&](int pack) {
      sum.of[0] += softmax.is_log ? d[pack].sum() : (d[pack] * x[pack].widen()).sum();
    });
    sum = pass == Pass::kApply ? partials.load(row) : team.merge(sum);
    if (pass == Pass::kMeasure) {
      partials.store(row, sum);
      continue;
    }
    unrolled<Tile::kPacks>([&](int pack) {
      const Values<Tile> own = x[pack].widen();
      if (!softmax.is_log) return void(d[pack] = own * (d[pack] - sum.of[0]));
      unrolled<Tile::kPack>([&](int i) {
        d[pack][i] -= ScalarMath<Acc>::exp((own[i] - level) - log_sum) * sum.of[0];
      });
    });
    if (where) replace_others(d, kept, 0);
    unrolled<Tile::kPacks>([&](int pack) { d_x_out.store(row, pack, d[pack]); });
  }
}

void launch_walk(const Softmax& softmax, const TeamPlan& teams, Stream stream) {
  visit_tile<kSoftmaxPacks>(teams.tile, [&](auto variant) {
    using Variant = decltype(variant);
    using Acc = typename Variant::Tile::Acc;
    if constexpr (std::is_same_v<typename Variant::Narrow, typename Variant::Wide>) {
      softmax.d_y ? launch_rows<Sums<Acc, 1>>(softmax_backward<Variant>, softmax, softmax, teams,
                                              softmax.workspace, stream)
                  : launch_rows<LogSumExp<ScalarMath<Acc>>>(softmax_walk<Variant>, softmax, softmax,
                                                            teams, softmax.workspace, stream);
    }
  });
}

}  // namespace jax_ops::reduce
