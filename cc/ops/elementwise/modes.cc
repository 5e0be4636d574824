#include "ops/elementwise/modes.h"

#include <algorithm>

namespace jax_ops::elementwise {

Modes Modes::from(const Buffer (&buffers)[kArrays], std::string_view places) {
  const Buffer& result = buffers[kResult];
  std::vector<Mode> all(result.rank);
  for (int axis = 0; axis < result.rank; ++axis) all[axis].extent = result.shape[axis];

  Modes modes{};
  for (int array = 0; array < kArrays; ++array) {
    const Buffer& buffer = buffers[array];
    const std::string_view word = places.substr(0, places.find(' '));
    places.remove_prefix(min(word.size() + 1, places.size()));
    if (!buffer) continue;
    const bool is_scales = array == kScales;  // Their last axis is not a mode.
    require(static_cast<int>(word.size()) == buffer.rank - is_scales, "wrong number of modes");
    int64_t stride = size_of(buffer.dtype);
    is_scales ? stride *= buffer.shape[buffer.rank - 1]
              : modes.element_bytes[modes.arrays++] = stride;
    for (int axis = word.size() - 1; axis >= 0; stride *= buffer.shape[axis--]) {
      Mode& mode = all.at(word[axis] - '0');
      require(buffer.shape[axis] == 1 || buffer.shape[axis] == mode.extent, "extents differ");
      if (buffer.shape[axis] > 1) mode.strides[array] = stride;
    }
  }

  const auto continues = [](const Mode& inner, const Mode& outer) {
    return std::equal(inner.strides, inner.strides + kArrays, outer.strides,
                      [&](int64_t near, int64_t far) { return near * inner.extent == far; });
  };
  for (auto mode = all.rbegin(); mode != all.rend(); ++mode) {
    if (mode->extent == 1) continue;
    if (modes.rank && continues(modes.of[modes.rank - 1], *mode)) {
      modes.of[modes.rank - 1].extent *= mode->extent;
    } else {
      require(modes.rank < kMaxModes, "too many modes");
      modes.of[modes.rank++] = *mode;
    }
  }
  return modes;
}

int64_t Modes::elements() const {
  int64_t count = 1;
  for (int mode = 0; mode < rank; ++mode) count *= of[mode].extent;
  return count;
}

std::vector<int> Modes::order(int array) const {
  std::vector<int> found;
  for (int mode = 0; mode < rank; ++mode) {
    if (of[mode].strides[array]) found.push_back(mode);
  }
  std::sort(found.begin(), found.end(),
            [&](int a, int b) { return of[a].strides[array] < of[b].strides[array]; });
  return found;
}

}  // namespace jax_ops::elementwise
