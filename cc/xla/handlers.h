// Turns an operation into FFI handlers. An operation is a type with `kName`, `decode(Call)`,
// `run_cpu(arguments, Pool)` and `run_gpu(arguments, Stream)`. `add_targets` may be given another
// type, whose `run(Call)` readies a GPU's call before any graph is captured.
#pragma once

#include <exception>

#include "build_facts.h"
#include "cpu/parallel.h"
#include "gpu/host/device.h"
#include "xla/call.h"
#include "xla/target.h"

namespace jax_ops::xla {
namespace detail {

class XlaPool final : public cpu::Pool {
 public:
  explicit XlaPool(ffi::ThreadPool pool) : pool_(pool) {}

 private:
  int64_t threads() override { return pool_.num_threads(); }
  void schedule(std::function<void()> task) override { pool_.Schedule(std::move(task)); }

  ffi::ThreadPool pool_;
};

// `Context` is what XLA adds to the call for `Op::run`: a thread pool, a stream, or for the
// emulator nothing.
template <ffi::ExecutionStage kStage, class Op, class... Context>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  constexpr auto run = [](auto operands, auto results, auto attributes, auto... context) {
    try {
      Op::run(Call(operands, results, attributes), context...);
      return ffi::Error::Success();
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string("jax_ops_") + Op::kName + ": " + error.what());
    }
  };
  auto binding = [] { return ffi::Ffi::Bind<kStage>().RemainingArgs().RemainingRets().Attrs(); };
  // Nothing here allocates device memory or waits for the device, so graphs may capture it.
  static auto* handler = [&] {
    if constexpr (sizeof...(Context) == 0) {
      return binding().To(run).release();
    } else {
      return binding()
          .template Ctx<Context...>()
          .To(run, {ffi::Traits::kCmdBufferCompatible})
          .release();
    }
  }();
  return handler->Call(frame);
}

template <class Op>
struct OnCpu : Op {
  static void run(const Call& call, ffi::ThreadPool threads) {
    XlaPool pool(threads);
    Op::run_cpu(Op::decode(call), pool);
  }
};

template <class Op>
struct OnGpu : Op {
  static void run(const Call& call, gpu::Stream stream) { Op::run_gpu(Op::decode(call), stream); }

  static void run(const Call& call) {
    call.poison_results();
    run(call, nullptr);
  }
};

}  // namespace detail

template <class Op, class Initializer = void>
void add_targets(Targets& targets) {
  using namespace detail;
  constexpr auto kExecute = ffi::ExecutionStage::kExecute;
  const auto add = [&](std::string_view platform, XLA_FFI_Handler* handler) {
    targets.push_back({std::string("jax_ops_") + Op::kName, std::string(platform),
                       reinterpret_cast<void*>(handler)});
  };
  if constexpr (build::kGpuPlatform == "cpu") {  // The emulator stands in for the CPU kernels.
    add("cpu", handle<kExecute, OnGpu<Op>>);
  } else {
    add("cpu", handle<kExecute, OnCpu<Op>, ffi::ThreadPool>);
    if constexpr (!build::kGpuPlatform.empty()) {
      add(build::kGpuFfiPlatform, handle<kExecute, OnGpu<Op>, ffi::PlatformStream<gpu::Stream>>);
      if constexpr (!std::is_void_v<Initializer>) {
        XLA_FFI_Handler* initializer = handle<ffi::ExecutionStage::kInitialize, Initializer>;
        targets.back().initializer = reinterpret_cast<void*>(initializer);
      }
    }
  }
}

}  // namespace jax_ops::xla
