// The softmax of most calls: a team holds its row in shared memory, and goes through it three
// times.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "gpu/device/scalar_math.h"
#include "gpu/tile/collectives.h"
#include "gpu/tile/held_row.h"
#include "gpu/tile/mask.h"
#include "ops/reduce/kernels.h"

namespace jax_ops::reduce {

using namespace gpu;

template <class T>
JAX_OPS_KERNEL(vendor::kMaxWalkThreads)
void softmax_held(const JAX_OPS_IN_PLACE Softmax softmax, const TeamLayout layout,
                  const int packs) {
  using Tile = HeldTile<T>;
  using Stored = Pack<T, float, Tile::kPack>;
  using Math = ScalarMath<float>;
  const Place<Tile> place(softmax.space, layout, softmax.x);
  HeldRow<Tile> row(place, softmax.space.width, packs);
  const auto x = row.template fetch<T>(softmax.x, -Math::kInfinity);
  Collectives<true> team(layout);
  await_packs();

  const auto leave_out = [&](Stored& pack, const Slot& slot, float others) {
    const char* mask = slot.in(place.template window<uint8_t>(softmax.where)).at;
    pack.keep_only(true_among<Tile::kPack>(Row<Tile>::kWhole, mask),
                   Stored::repeat(narrow<T>(others)));
  };
  if (softmax.where) {
    row.each([&](const Slot& slot) {
      Stored pack = x.load(slot);
      if (slot.exists) leave_out(pack, slot, -Math::kInfinity), pack.store(x.at(slot));
    });
  }
  const auto each_element = [&](auto use) {
    row.each([&](const Slot& slot) {
      const auto values = x.load(slot).widen();
      unrolled<Tile::kPack>([&](int i) { use(values[i], i % 2); });
    });
  };

  // A thread takes its exponentials at its own level, so the team meets once.
  float tops[2] = {-Math::kLargest, -Math::kLargest}, sums[2] = {};
  each_element([&](float own, int chain) { tops[chain] = fmaxf(tops[chain], own); });
  const float own_level = fminf(fmaxf(tops[0], tops[1]), Math::kLargest);
  each_element([&](float own, int chain) { sums[chain] += Math::exp(own - own_level); });
  const auto whole = team.merge(LogSumExp<Math>{own_level, sums[0] + sums[1]});
  const float sum = whole.sum + 0 * whole.sum;  // An infinite element spoils its whole row.
  const float log_sum = softmax.is_log ? Math::log(sum) : 0, factor = Math::divide(1, sum);
  if (softmax.level) place.scalars(softmax.level).store(place.row(0), whole.level);
  if (softmax.log_sum) place.scalars(softmax.log_sum).store(place.row(0), log_sum);
  if (!softmax.y) return;

  const auto y = place.template window<T>(softmax.y);
  const auto store = [&](float left_out, auto function) {
    row.each([&](const Slot& slot) {
      const auto shifted = x.load(slot).widen() - whole.level;
      Stored pack =
          Stored::round(Values<Tile>::generate([&](int i) { return function(shifted[i]); }));
      if (!slot.exists) return;
      // Otherwise what is left out has its value already.
      if (softmax.where && !(sum > 0)) leave_out(pack, slot, left_out);
      vendor::store_once(slot.in(y).at, pack);
    });
  };
  if (softmax.is_log)
    return store(-Math::kInfinity, [&](float shifted) { return shifted - log_sum; });
  store(0, [&](float shifted) { return Math::exp(shifted) * factor; });
}

void launch_held(const Softmax& softmax, const TeamPlan& plan, Stream stream) {
  const DType dtype = softmax.x.dtype;
  const auto kernel = dtype == DType::kFloat32   ? softmax_held<float>
                      : dtype == DType::kFloat16 ? softmax_held<Float16>
                                                 : softmax_held<BFloat16>;
  vendor::launch(kernel, plan.launch, stream, softmax, plan.layout, plan.tile.packs);
}

}  // namespace jax_ops::reduce
