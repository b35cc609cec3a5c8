#include "driver/launch.h"

#include <array>

#include "driver/capture.h"
#include "driver/capture_notes.h"
#include "driver/machine.h"
#include "driver/observer.h"
#include "driver/stalls.h"

namespace npu::driver {
namespace {

// An open-addressed table keyed by the name's address, so that counting takes no lock and hashes no string.
struct Counter {
  std::atomic<const char*> name;
  std::atomic<int64_t> count;
};
constexpr size_t kCounterBits = 13;
using Counters = std::array<Counter, size_t{1} << kCounterBits>;
std::array<Counters, 3> counters;

using Watches = std::vector<std::unique_ptr<Watch>>;

Watches announce(Queue& queue, Command& command) {
  Watches watches;
  notify_observers([&](Observer& observer) {
    if (auto watch = observer.launching(queue, command)) watches.push_back(std::move(watch));
  });
  count_launch(command.path, command.name);
  return watches;
}

void start_command(const Command& command, const Watches& watches) {
  for (const auto& watch : watches) watch->starting(command);
  command.run();
}

void finish_command(const Command& command, const Watches& watches) {
  for (auto watch = watches.rbegin(); watch != watches.rend(); ++watch) (*watch)->finished(command);
}

void run_watched(const Command& command, const Watches& watches) {
  const WriteScope writes(command);
  start_command(command, watches);
  finish_command(command, watches);
}

}  // namespace

void launch(Queue& queue, Command command) {
  if (const std::shared_ptr<Capture> capture = queue.capture()) {
    if (capture_notes.command != nullptr) command.context = capture_notes.command(*capture, queue, command);
    return capture->add(queue, std::move(command));
  }
  Watches watches = announce(queue, command);
  // Communication never blocks its caller: the other rank may be waiting for the caller's next command.
  // Nor does anything else, while a queue is waiting for the caller to record an external event.
  const bool communicates = command.path == Path::Communication;
  const bool must_wait = (launches_block() && !communicates && !any_wait_is_open()) || queue.is_running_here();
  if (must_wait || (command.host_time <= kLongestInlineTime && !communicates)) {
    if (const Queue::Turn turn(queue, must_wait); turn) {
      try {
        run_watched(command, watches);
      } catch (const std::exception& error) {
        raise_from(queue, command.name, error);
      }
      return;
    }
  }
  const char* name = command.name;
  if (watches.empty() && command.accesses.empty()) {
    queue.push(name, std::move(command.run));
    return;
  }
  auto watched = std::make_shared<std::pair<Command, Watches>>(std::move(command), std::move(watches));
  queue.push(name, [watched] { run_watched(watched->first, watched->second); });
}

void launch_on_caller(Queue& queue, Command& command, const std::function<void()>& deliver) {
  refuse_wait_in_capture(queue, command.name);
  const Watches watches = announce(queue, command);
  const WriteScope writes(command);
  {
    const Queue::Turn turn(queue, /*wait=*/true);
    start_command(command, watches);
  }
  if (deliver) deliver();
  finish_command(command, watches);
}

void raise_from(const Queue& queue, const char* name, const std::exception& error) {
  const std::string message = std::string(name) + " failed on " + queue.label() + ": " + error.what();
  if (dynamic_cast<const std::out_of_range*>(&error) != nullptr) throw IndexFailure(message);
  throw std::runtime_error(message);
}

void count_launch(Path path, const char* name) {
  Counters& table = counters[static_cast<size_t>(path)];
  const size_t first = (reinterpret_cast<uintptr_t>(name) * 0x9e3779b97f4a7c15U) >> (64 - kCounterBits);
  for (size_t probe = 0; probe < table.size(); ++probe) {
    Counter& counter = table[(first + probe) % table.size()];
    const char* owner = counter.name.load(std::memory_order_acquire);
    if (owner == nullptr && counter.name.compare_exchange_strong(owner, name)) owner = name;
    if (owner == name) {
      counter.count.fetch_add(1, std::memory_order_relaxed);
      return;
    }
  }
}

std::map<std::string, int64_t> launch_counts(Path path) {
  std::map<std::string, int64_t> counts;
  for (const Counter& counter : counters[static_cast<size_t>(path)]) {
    if (const char* name = counter.name.load(std::memory_order_acquire)) counts[name] += counter.count;
  }
  return counts;
}

}  // namespace npu::driver
