#pragma once

#include "xla/target.h"

namespace jax_ops::reduce {

void add_targets(xla::Targets& targets);

}  // namespace jax_ops::reduce
