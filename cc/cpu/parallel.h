// A parallel loop on XLA's threads.
#pragma once

#include <functional>

#include "core/portable.h"

namespace jax_ops::cpu {

// Below this many elements, a task costs more to hand to a thread than to run.
constexpr int64_t kTaskElements = 1 << 15;

class Pool {
 public:
  virtual ~Pool() = default;

  // Runs body(0) ... body(tasks - 1) and returns when all are done.
  void for_each(int64_t tasks, const std::function<void(int64_t)>& body);

  // Calls `body(group, part)` for each part of each group, with small parts sharing a task.
  template <class Body>
  void for_parts(int64_t groups, int64_t parts, int64_t part_elements, Body body) {
    const int64_t count = groups * parts, per_task = ceil_div(kTaskElements, part_elements);
    for_each(ceil_div(count, per_task), [&](int64_t task) {
      for (int64_t i = task * per_task; i < min((task + 1) * per_task, count); ++i)
        body(i / parts, i % parts);
    });
  }

 private:
  virtual int64_t threads() = 0;
  virtual void schedule(std::function<void()> task) = 0;
};

// For a result that is about to be written whole. XLA's large results are fresh from the kernel of
// the operating system, and faulting them in 4 KiB at a time costs more than computing them.
void prefer_huge_pages(char* data, int64_t bytes);

}  // namespace jax_ops::cpu
