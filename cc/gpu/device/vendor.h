// The build's vendor header. docs/backends.md says how to add one.
#pragma once

#include JAX_OPS_VENDOR_HEADER
