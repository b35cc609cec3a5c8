#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "kernels/types.h"

namespace npu::kernels {

// Sizes the one oneTBB arena that all streams and devices share. Starts no thread.
NPU_KERNEL_API void set_thread_count(int count);
NPU_KERNEL_API int thread_count();
// The same, but one inside a task.
int threads_at_hand();

// One of a task's equal parts.
struct Share {
  int64_t part;
  int64_t parts;

  // Its part of [begin, end), which is cut at multiples of `unit` from `begin`. It may be empty.
  std::pair<int64_t, int64_t> of(int64_t begin, int64_t end, int64_t unit = 1) const {
    const int64_t units = ceil_div(end - begin, unit);
    const auto edge = [&](int64_t index) { return std::min(end, begin + (units * index / parts * unit)); };
    return {edge(part), edge(part + 1)};
  }
};

// Bodies are called only through these, so that each is compiled once.
NPU_KERNEL_API void run_tasks(int64_t count, void (*task)(const void* context, int64_t index), const void* context);
NPU_KERNEL_API void run_tapered(int64_t count, int64_t most_parts,
                                void (*task)(const void* context, int64_t index, Share share), const void* context);
NPU_KERNEL_API void run_ranges(int64_t size, int64_t grain,
                               void (*range)(const void* context, int64_t begin, int64_t end), const void* context);

// Calls `body(index)` once for each index in [0, count), on any thread and in any order. Inside another task it runs
// serially. An exception reaches the caller.
template <class Body>
void parallel_tasks(int64_t count, const Body& body) {
  run_tasks(count, [](const void* context, int64_t index) { (*static_cast<const Body*>(context))(index); }, &body);
}

// The same with `body(index, share)`, where the tasks that will run last come in up to `most_parts` shares, so that
// the threads finish together.
template <class Body>
void parallel_tapered(int64_t count, int64_t most_parts, const Body& body) {
  const auto task = [](const void* context, int64_t index, Share share) {
    (*static_cast<const Body*>(context))(index, share);
  };
  run_tapered(count, most_parts, task, &body);
}

// Inside a body of parallel_tapered, at its start: the call that this thread will probably make next, if any.
std::optional<std::pair<int64_t, Share>> likely_next_task();

// Calls `body(begin, end)` on ranges that cover [0, size), each about `grain` long or longer. The ranges depend on the
// thread count, so a sum that must repeat bit for bit cuts its own and uses parallel_tasks.
template <class Body>
void parallel_for(int64_t size, int64_t grain, const Body& body) {
  const auto range = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_ranges(size, grain, range, &body);
}

// Elements of a streaming loop that are worth a task of their own.
constexpr int64_t kGrainElements = 16384;

// The grain for parallel_for when one index covers `elements` of such a loop.
constexpr int64_t grain_for(int64_t elements) { return ceil_div(kGrainElements, std::max<int64_t>(elements, 1)); }

// Calls `body(item)` for each of several independent items, where `body` is itself parallel. Large items run one after
// another on all threads, and the small ones share the threads between them.
template <class Items, class Size, class Body>
void parallel_over_items(const Items& items, const Size& elements_of, const Body& body) {
  if (items.size() == 1) return body(items[0]);
  constexpr int64_t kLarge = 8 * kGrainElements;
  int64_t small_elements = 0;
  for (const auto& item : items) {
    if (elements_of(item) >= kLarge) {
      body(item);
    } else {
      small_elements += elements_of(item);
    }
  }
  const auto count = static_cast<int64_t>(items.size());
  parallel_for(count, grain_for(small_elements / std::max<int64_t>(count, 1)), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      if (elements_of(items[index]) < kLarge) body(items[index]);
    }
  });
}

}  // namespace npu::kernels
