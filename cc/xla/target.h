// What the module hands to Python for each FFI target.
#pragma once

#include <string>
#include <vector>

namespace jax_ops::xla {

struct Target {
  std::string name;
  std::string platform;
  void* handler;
  void* initializer = nullptr;  // For the stage before any graph is captured.
};

using Targets = std::vector<Target>;

}  // namespace jax_ops::xla
