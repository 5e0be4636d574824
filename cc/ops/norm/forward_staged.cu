// The norms that have dropout, or quantize in a way that forward_quantized.cu does not. These
// stages cost so many instructions that few can be spent on anything else, so a thread takes many
// packs of a row held in shared memory.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "gpu/tile/dispatch.h"
#include "gpu/tile/held_row.h"
#include "ops/norm/kernels.h"
#include "ops/norm/moments.h"
#include "ops/norm/stages.h"

namespace jax_ops::norm {

using namespace gpu;

template <class Variant, bool kQuantizes>
JAX_OPS_KERNEL(vendor::kMaxWalkThreads)
void forward_staged(const JAX_OPS_IN_PLACE Forward norm, const TeamLayout layout, const int packs) {
  using Tile = typename Variant::Tile;
  using Narrow = typename Variant::Narrow;
  using Wide = typename Variant::Wide;
  constexpr Row<Tile> kWhole{Row<Tile>::kWhole};
  Team<Tile> team(norm.space, layout, norm.x);
  HeldRow<Tile> row(team, norm.space.width, packs);
  // Before the row, since loads come back in order.
  const Seed seed =
      norm.dropout ? team.template scalars<Seed>(norm.dropout.seeds).load(team.row(0)) : Seed{};
  const auto total = row.template fetch<Wide>(norm.residual ? norm.residual : norm.x, 0);
  if (norm.residual) {
    const auto x = row.template fetch<Narrow>(norm.x, 0);
    static_assert(kHeldPacks * Tile::kPack <= 64);
    uint64_t kept = 0;  // Drawn while the row is on its way.
    if (norm.dropout) {
      row.each([&](const Slot& slot) {
        if (!slot.exists) return;
        uint32_t own = draw_kept<Tile>(norm.dropout, seed, team.column(0) + slot.offset);
        vendor::obscure(own);  // Or each of its bits is placed with 64-bit instructions.
        kept |= uint64_t{own} << slot.number * Tile::kPack;
      });
    }
    const auto total_out = team.template window<Wide>(norm.total);
    const auto x_bias = team.template parameter<Edges::kWholePacks>(norm.x_bias);
    await_packs();
    row.each([&](const Slot& slot) {
      if (!slot.exists) return;
      Values<Tile> own = x.load(slot).widen();
      if (x_bias)
        x_bias.visit([&](const auto& typed) { own += slot.in(typed).load(kWhole, 0).widen(); });
      if (norm.dropout) own = dropped(norm.dropout, kept >> slot.number * Tile::kPack, own);
      const auto sum = total_out.round(own + total.load(slot).widen());
      sum.store(total.at(slot));
      if (total_out) slot.in(total_out).store(kWhole, 0, sum);
    });
  }
  await_packs();

  const auto for_packs = [&](auto use) {
    row.each([&](const Slot& slot) { use(0, slot.row<Tile>(), 0, total.load(slot).widen()); });
  };
  const float inverse_width = norm.inverse_width.as<float>();
  const auto moments = measure<Variant, 1>(team, for_packs, norm.center, inverse_width)[0];
  const float inv_std =
      vendor::inverse_sqrt(moments.squares * inverse_width + norm.epsilon.as<float>());
  if (norm.mean) team.scalars(norm.mean).store(team.row(0), moments.mean);
  if (norm.inv_std) team.scalars(norm.inv_std).store(team.row(0), inv_std);

  // Of several packs at once, so that their parameters' loads are in flight together.
  const Forward& call = vendor::first_argument(norm);
  constexpr int kAtOnce = kQuantizes ? kHeldPacks : 2;
  const auto results_from = [&](int first) {
    auto y = Fragment<Values<Tile>, kAtOnce>::generate([&](int i) {
      const Slot slot = row.slot(first + i);
      return (slot.exists ? total.load(slot) : decltype(total.load(slot)){}).widen();
    });
    const auto with = [&](const RowView& view, auto use) {
      if (!view) return;
      team.template parameter<Edges::kWholePacks>(view).visit([&](const auto& typed) {
        unrolled<kAtOnce>([&](int i) {
          const Slot slot = row.slot(first + i);
          use(y[i], slot.in(typed).load(slot.row<Tile>(), 0).widen());
        });
      });
    };
    const float base = call.weight_base.as<float>();
    if (call.center) unrolled<kAtOnce>([&](int i) { y[i] = y[i] - moments.mean; });
    unrolled<kAtOnce>([&](int i) { y[i] = y[i] * inv_std; });
    with(call.weight, [&](auto& own, const auto& weight) { own *= weight + base; });
    with(call.bias, [&](auto& own, const auto& bias) { own += bias; });
    if (kQuantizes)
      with(call.quantized.smooth, [&](auto& own, const auto& smooth) { own *= smooth; });
    return y;
  };

  if constexpr (kQuantizes) {
    const Quantized& quantized = call.quantized;
    const auto y = results_from(0);
    Largest largest{0};
    unrolled<kAtOnce>([&](int i) {
      const Largest own = magnitude<Tile>(y[i]);
      largest.merge({row.slot(i).exists ? own.value : 0});
    });
    const float scale = quantized.scale_for(team.merge(largest).value), inverse = 1 / scale;
    team.scalars(quantized.scales).store(team.row(0), scale);
    const auto values = team.template window<uint8_t>(quantized.values);
    if (!values) return;
    quantized.visit_format([&](auto format) {
      unrolled<kAtOnce>([&](int i) {
        const Slot slot = row.slot(i);
        slot.in(values).store(slot.row<Tile>(), 0, codes<Tile>(format, y[i], inverse));
      });
    });
  } else if (const auto y_out = team.template window<Narrow>(call.y)) {
    JAX_OPS_ROLLED
    for (int first = 0; first < packs; first += kAtOnce) {
      const auto y = results_from(first);
      unrolled<kAtOnce>([&](int i) {
        const Slot slot = row.slot(first + i);
        slot.in(y_out).store(slot.row<Tile>(), 0, y[i]);
      });
    }
  }
}

void launch_staged(const Forward& norm, const TeamPlan& plan, Stream stream) {
  static constexpr PackLimits kFirstPack{1, 1};
  visit_typed_tile<Edges::kWholePacks, kFirstPack>(plan.tile, [&](auto variant) {
    using Variant = decltype(variant);
    vendor::launch(norm.quantized ? forward_staged<Variant, true> : forward_staged<Variant, false>,
                   plan.launch, stream, norm, plan.layout, plan.tile.packs);
  });
}

}  // namespace jax_ops::norm
