// The statistics of rows that a team holds.
#pragma once

#include "gpu/tile/team.h"

namespace jax_ops::norm {

// Two passes for a layer norm, of which 16-bit rows seldom need the second; an RMS norm takes its
// moments about zero. The rows share their reductions. `inverse_count` is 1 / team.count(), which
// loops would not hoist.
//
// `for_packs(use)` calls `use(r, row, pack, values)` for each pack of each row r.
template <class Variant, int kRows, class Team, class ForPacks, class Acc>
JAX_OPS_DEVICE gpu::Fragment<Moments<Acc>, kRows> measure(Team& team, ForPacks for_packs,
                                                          bool center, Acc inverse_count) {
  using namespace gpu;
  using Tile = typename Variant::Tile;
  using Result = Fragment<Moments<Acc>, kRows>;
  const Acc count = team.count();

  if (!center) {
    Sums<Acc, kRows> squares{};
    for_packs([&](int r, Row<Tile>, int, const Values<Tile>& total) {
      squares.of[r] += (total * total).sum();
    });
    squares = team.merge(squares);
    return Result::generate([&](int r) { return Moments<Acc>{count, 0, squares.of[r]}; });
  }

  // While mean² is at most 4 times the variance, sum(x²) - mean * sum(x) cancels little, and the
  // mean's rounding is far below what 16 bits show.
  constexpr bool kIsNarrow = !Variant::kIsGeneral && sizeof(typename Variant::Wide) == 2;
  Sums<Acc, (1 + kIsNarrow) * kRows> first{};
  for_packs([&](int r, Row<Tile>, int, const Values<Tile>& total) {
    first.of[r] += total.sum();
    if constexpr (kIsNarrow) first.of[kRows + r] += (total * total).sum();
  });
  first = team.merge(first);

  Result moments;
  bool is_settled[kRows] = {};
  unrolled<kRows>([&](int r) {
    const Acc sum = first.of[r], quotient = sum * inverse_count;
    // Rounded as a division would be: in a huge row, even one bit's deviation overflows its square.
    const Acc mean = fma(fma(-quotient, count, sum), inverse_count, quotient);
    moments[r] = {count, is_finite(quotient) ? mean : quotient, 0};
    if constexpr (kIsNarrow) {
      const Acc share = moments[r].mean * sum, squares = first.of[kRows + r] - share;
      moments[r].squares = squares;
      is_settled[r] = share <= 4 * squares && is_finite(squares);
    }
  });

  // Where this pass is seldom taken, it takes one row at a time and does not branch on cut packs.
  // Both need fewer registers.
  constexpr int kAtOnce = kIsNarrow ? 1 : kRows;
  constexpr bool kSelects = kIsNarrow && Tile::kEdges == Edges::kCutPacks;
  unrolled<kRows / kAtOnce>([&](int turn) {
    if (kIsNarrow && !vendor::any_lane(!is_settled[turn])) return;
    Sums<Acc, 2 * kAtOnce> second{};
    for_packs([&](int r, Row<Tile> row, int pack, const Values<Tile>& total) {
      const auto centered = total - moments[r].mean;
      const auto deviations = kSelects ? row.selected(pack, centered) : row.masked(pack, centered);
      const Acc sum = deviations.sum(), squares = (deviations * deviations).sum();
      if (r / kAtOnce != turn || !row.has(pack)) return;
      second.of[r % kAtOnce] += squares, second.of[kAtOnce + r % kAtOnce] += sum;
    });
    second = team.merge(second);
    unrolled<kAtOnce>([&](int i) {
      auto& own = moments[turn + i];
      if (is_settled[turn + i]) return;
      own =
          Moments<Acc>::about(own.mean, count, inverse_count, second.of[kAtOnce + i], second.of[i]);
    });
  });
  return moments;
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
