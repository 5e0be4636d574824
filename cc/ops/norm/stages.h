// The stages that a GPU's norm may have before and after its statistics: dropout, and quantizing.
#pragma once

#include "gpu/tile/scalar_math.h"
#include "gpu/tile/team.h"
#include "ops/norm/arguments.h"

namespace jax_ops::norm {

// `column` is that of the pack's first element.
template <class Tile>
JAX_OPS_DEVICE gpu::Values<Tile> dropped(const Dropout& dropout, const Seed& seed, int64_t column,
                                         const gpu::Values<Tile>& values) {
  using Acc = typename Tile::Acc;
  uint32_t bits = 0;
  if constexpr (Tile::kEdges == gpu::Edges::kWholePacks) {
    gpu::unrolled<Tile::kPack / 4>([&](int i) {
      bits |= dropout.keeps_four(seed, static_cast<uint32_t>(column) / 4 + i) << 4 * i;
    });
  } else {
    bits = dropout.keeps(seed, column, Tile::kPack);
  }
  return gpu::Values<Tile>::generate(
      [&](int i) { return bits >> i & 1 ? values[i] * dropout.factor.as<Acc>() : 0; });
}

template <class Tile>
JAX_OPS_DEVICE gpu::Largest magnitude(const gpu::Row<Tile>& row, const gpu::PerPack<Tile>& values) {
  gpu::Largest found{0};
  gpu::unrolled<Tile::kPacks>([&](int pack) {
    if (!row.has(pack)) return;
    const auto own = row.masked(pack, values[pack]);
    gpu::unrolled<Tile::kPack>([&](int i) { found.merge({fabsf(static_cast<float>(own[i]))}); });
  });
  return found;
}

template <class Tile>
JAX_OPS_DEVICE void store_quantized(const Quantized& quantized,
                                    const gpu::Window<Tile, uint8_t>& to, const gpu::Row<Tile>& row,
                                    const gpu::PerPack<Tile>& values, float scale) {
  using Bytes = std::conditional_t<Tile::kPack == 8, uint64_t,
                                   std::conditional_t<Tile::kPack == 4, uint32_t, uint16_t>>;
  if (!to) return;
  const float inverse = 1 / scale;
  gpu::Fragment<Bytes, Tile::kPacks> packs{};
  quantized.visit_format([&](auto format) {
    using Format = decltype(format);
    gpu::unrolled<Tile::kElements / 2>([&](int pair) {
      const int pack = 2 * pair / Tile::kPack, i = 2 * pair % Tile::kPack;
      float low = static_cast<float>(values[pack][i]) * inverse,
            high = static_cast<float>(values[pack][i + 1]) * inverse;
      if constexpr (std::is_same_v<Format, Quantized::Int8>) {
        packs[pack] |= Bytes(Format::round_pair(low, high)) << 8 * i;
      } else {
        packs[pack] |= Bytes(gpu::vendor::to_float8_pair<Format>(low, high)) << 8 * i;
      }
    });
  });
  gpu::unrolled<Tile::kPacks>([&](int pack) {
    char* at = to.address(pack);
    const bool is_aligned = Tile::kEdges == gpu::Edges::kWholePacks ||
                            reinterpret_cast<uintptr_t>(at) % sizeof(Bytes) == 0;
    if (is_aligned && row.is_whole(pack)) return void(*reinterpret_cast<Bytes*>(at) = packs[pack]);
    if constexpr (Tile::kEdges != gpu::Edges::kWholePacks) {
      JAX_OPS_ROLLED
      for (int i = 0; i < Tile::kPack; ++i) {
        if (row.mask(pack) >> i & 1) at[i] = static_cast<char>(packs[pack] >> 8 * i);
      }
    }
  });
}

}  // namespace jax_ops::norm
