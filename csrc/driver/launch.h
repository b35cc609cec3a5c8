#pragma once

// Everything that a device does is a command, and starts here.

#include <map>
#include <stdexcept>
#include <string>

#include "driver/command.h"
#include "driver/frozen_weights.h"
#include "driver/queue.h"

namespace npu::driver {

// Handing work to a worker costs about 6 microseconds and a cold cache. So a command that takes less than this runs
// on its caller, if the queue is idle.
constexpr int64_t kLongestInlineTime = 100'000;

// Whether anyone will read Command::accesses. Describing memory costs more than a small operator does.
inline bool wants_accesses(const Queue& queue) {
  return any_observer.load(std::memory_order_relaxed) || any_frozen.load(std::memory_order_relaxed) ||
         queue.is_capturing();
}

// Runs the command in the queue's order, usually later. A failure is raised here or by the next wait. A capturing
// queue only records it.
void launch(Queue& queue, Command command);

// Drains the queue and runs the command on the calling thread, and then `deliver`, which may allocate and store the
// results. It runs outside the command's turn, since an allocation may wait. Exceptions pass through unchanged.
// A capturing queue refuses.
void launch_on_caller(Queue& queue, Command& command, const std::function<void()>& deliver = nullptr);

void count_launch(Path path, const char* name);
std::map<std::string, int64_t> launch_counts(Path path);

// What raise_from makes of std::out_of_range, for the operators that raise IndexError.
struct IndexFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] void raise_from(const Queue& queue, const char* name, const std::exception& error);

// What launch_on_caller comes to for a library operator, where wants_accesses() is false.
template <class Run>
decltype(auto) run_unobserved_on_caller(Queue& queue, const char* name, const Run& run) {
  count_launch(Path::Library, name);
  const Queue::Turn turn(queue, /*wait=*/true);
  return run();
}

// Runs `run` now if that is the quickest way, without building a Command. Returns false if the caller must launch one.
template <class Run>
bool try_launch_inline(Queue& queue, const char* name, int64_t host_time, const Run& run) {
  if (host_time > kLongestInlineTime || wants_accesses(queue)) return false;
  const Queue::Turn turn(queue, /*wait=*/false);
  if (!turn) return false;
  count_launch(Path::Native, name);
  try {
    run();
  } catch (const std::exception& error) {
    raise_from(queue, name, error);
  }
  return true;
}

}  // namespace npu::driver
