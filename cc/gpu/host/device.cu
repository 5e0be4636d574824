#include "gpu/device/vendor.h"
// The vendor header comes first.
#include <atomic>

#include "core/memo.h"
#include "gpu/host/device.h"

namespace jax_ops::gpu {
namespace {

std::atomic<bool> portable_paths{false};

}  // namespace

Device current_device() {
  static auto& devices = *new Memo<int, Device>;
  const int ordinal = vendor::current_ordinal();
  Device device = devices.get(ordinal, [&] { return vendor::describe(ordinal); });
  if (portable_paths) {
    device.has_warpgroups = false;
    for (int& clusters : device.resident_clusters) clusters = 0;
  }
  return device;
}

void use_portable_paths(bool portable) { portable_paths = portable; }
bool uses_portable_paths() { return portable_paths; }

Versions versions() { return vendor::versions(); }

}  // namespace jax_ops::gpu
