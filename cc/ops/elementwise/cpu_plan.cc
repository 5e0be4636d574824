#include "ops/elementwise/cpu_plan.h"

#include <algorithm>

#include "core/memo.h"
#include "cpu/instruction_sets.h"

namespace jax_ops::elementwise {
namespace {

// A run is a new stream for the prefetcher, which takes a few lines to follow.
constexpr int kStartBytes = 192;

struct Leg {
  int length;
  int64_t from, to;
};

// Every combination of the legs' indices, the first leg fastest.
std::vector<Copy::Offsets> offsets_of(const std::vector<Leg>& legs) {
  std::vector<Copy::Offsets> all{{0, 0}};
  for (const Leg& leg : legs) {
    const size_t inner = all.size();
    for (size_t i = 0; i < inner * (leg.length - 1); ++i)
      all.push_back({all[i].from + leg.from, all[i].to + leg.to});
  }
  return all;
}

bool is_dense(const std::vector<int64_t>& rows, int64_t row_bytes) {
  for (int64_t row = 0; row < static_cast<int64_t>(rows.size()); ++row) {
    if (rows[row] != row * row_bytes) return false;
  }
  return true;
}

Copy copy_of(std::vector<Leg> legs, int element_bytes) {
  // Moves the leg that continues a run of `bytes`, on the sides asked for, from `legs` to `taken`.
  const auto take = [&](int64_t& bytes, bool on_source, bool on_target, std::vector<Leg>& taken) {
    const auto leg = std::find_if(legs.begin(), legs.end(), [&](const Leg& leg) {
      return (!on_source || leg.from == bytes) && (!on_target || leg.to == bytes);
    });
    if (leg == legs.end()) return false;
    bytes *= leg->length, taken.push_back(*leg), legs.erase(leg);
    return true;
  };
  Copy copy{element_bytes, element_bytes};
  std::vector<Leg> shared, along_source, along_target;
  while (take(copy.run_bytes, true, true, shared));
  if (shared.empty()) {
    int64_t source_bytes = element_bytes, target_bytes = element_bytes;
    const auto longer_source = [&] { return take(source_bytes, true, false, along_source); };
    const auto longer_target = [&] { return take(target_bytes, false, true, along_target); };
    while (source_bytes < target_bytes ? longer_source() || longer_target()
                                       : longer_target() || longer_source());
    for (const auto& row : offsets_of(along_target)) copy.source_rows.push_back(row.from);
    for (const auto& row : offsets_of(along_source)) copy.target_rows.push_back(row.to);
    copy.is_source_dense = is_dense(copy.source_rows, source_bytes);
    copy.is_target_dense = is_dense(copy.target_rows, target_bytes);
  }
  copy.matrices = offsets_of(legs);
  return copy;
}

CpuPlan make_plan(const Modes& modes, int element_bytes) {
  const int most = kBufferBytes / max<int>(element_bytes, modes.element_bytes[kResult]);
  const Tile tile = choose_tile(modes, most, [&](const Tile& tile) {
    double bytes = 1024;
    for (int array = 0; array < modes.arrays; ++array) {
      const Runs& runs = tile.runs[array];
      bytes += runs.count * (runs.bytes + cpu::kLineBytes - runs.alignment + kStartBytes);
    }
    return bytes;
  });

  CpuPlan plan{Grid::of(modes, tile), tile.elements};
  for (int array = 0; array < modes.arrays; ++array) {
    std::vector<Leg> legs;
    int64_t buffered = modes.element_bytes[array];
    for (int mode = 0; mode < modes.rank; buffered *= tile.extents[mode++]) {
      const int64_t* strides = modes.of[mode].strides;
      const int64_t to = array == kResult || !element_bytes ? strides[kResult] : buffered;
      if (tile.extents[mode] > 1)
        legs.push_back({tile.extents[mode], array == kResult ? buffered : strides[array], to});
    }
    plan.copies[array] = copy_of(legs, modes.element_bytes[array]);
  }
  return plan;
}

}  // namespace

const CpuPlan& cpu_plan(const Modes& modes, int element_bytes) {
  struct Key {
    Modes modes;
    int64_t element_bytes;
  };
  static Memo<Key, CpuPlan> plans;
  return plans.get({modes, element_bytes}, [&] { return make_plan(modes, element_bytes); });
}

}  // namespace jax_ops::elementwise
