// The statistics of rows that a team holds.
#pragma once

#include "gpu/tile/team.h"

namespace jax_ops::norm {

// Two passes for a layer norm; an RMS norm takes its moments about zero. The rows share their
// reductions. `inverse_count` is 1 / team.count(), which loops would not hoist.
//
// `for_packs(use)` calls `use(r, row, pack, values)` for each pack of each row r.
template <class Variant, int kRows, class Team, class ForPacks, class Acc>
JAX_OPS_DEVICE gpu::Fragment<Moments<Acc>, kRows> measure(Team& team, ForPacks for_packs,
                                                          bool center, Acc inverse_count) {
  using namespace gpu;
  using Tile = typename Variant::Tile;
  using Result = Fragment<Moments<Acc>, kRows>;

  Sums<Acc, kRows> first{};
  if (!center) {
    for_packs([&](int r, Row<Tile>, int, const Values<Tile>& total) {
      first.of[r] += (total * total).sum();
    });
    first = team.merge(first);
    return Result::generate([&](int r) { return Moments<Acc>{team.count(), 0, first.of[r]}; });
  }
  for_packs([&](int r, Row<Tile>, int, const Values<Tile>& total) { first.of[r] += total.sum(); });
  first = team.merge(first);

  // The sum of 16-bit values has bits to spare, so its quotient needs no correction but a
  // division's.
  constexpr bool kCorrects = Variant::kIsGeneral || sizeof(typename Variant::Wide) > 2;
  const auto guess = Fragment<Acc, kRows>::generate([&](int r) {
    const Acc quotient = first.of[r] * inverse_count;
    const Acc remainder = fma(-quotient, team.count(), first.of[r]);
    return kCorrects || !is_finite(quotient) ? quotient : fma(remainder, inverse_count, quotient);
  });
  Sums<Acc, (1 + kCorrects) * kRows> second{};
  for_packs([&](int r, Row<Tile> row, int pack, const Values<Tile>& total) {
    const auto deviations = row.masked(pack, total - guess[r]);
    const Acc sum = deviations.sum(), squares = (deviations * deviations).sum();
    if (!row.has(pack)) return;
    second.of[r] += squares;
    if constexpr (kCorrects) second.of[kRows + r] += sum;
  });
  second = team.merge(second);
  return Result::generate([&](int r) {
    if constexpr (!kCorrects)
      return Moments<Acc>{team.count(), guess[r], second.of[r]};
    else
      return Moments<Acc>::about(guess[r], team.count(), inverse_count, second.of[kRows + r],
                                 second.of[r]);
  });
}

// Of rows in registers.
template <class Variant, int kRows, class Team, class Tile, class Packs, class Acc>
JAX_OPS_DEVICE auto measure(Team& team, const gpu::Row<Tile>& row, Packs* totals, bool center,
                            Acc inverse_count) {
  const auto for_packs = [&](auto use) {
    gpu::unrolled<kRows>([&](int r) {
      gpu::unrolled<Tile::kPacks>([&](int pack) {
        totals[r][pack].keep_packed();
        use(r, row, pack, totals[r][pack].widen());
      });
    });
  };
  return measure<Variant, kRows>(team, for_packs, center, inverse_count);
}

}  // namespace jax_ops::norm
