#pragma once

#include "xla/target.h"

namespace jax_ops::pairs {

void add_targets(xla::Targets& targets);

}  // namespace jax_ops::pairs
