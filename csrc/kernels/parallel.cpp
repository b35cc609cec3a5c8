#include "kernels/parallel.h"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/task_arena.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <map>
#include <mutex>
#include <thread>

#include "kernels/float_mode.h"

namespace npu::kernels {
namespace {

std::atomic<int> requested_threads{0};
thread_local bool inside_task = false;
thread_local int64_t task_step = 1;  // from this thread's task to its next, if all threads keep pace
thread_local std::optional<std::pair<int64_t, Share>> next_task;

// The caller claims tasks from the front and helpers from the back. So it never waits for a helper that has not woken
// yet, and consecutive kernels tend to touch the same data on the same core.
struct alignas(64) Job {
  void (*task)(const void*, int64_t);
  const void* context;
  int64_t count;
  FloatMode mode{};
  std::atomic<int64_t> claimed{0};
  std::atomic<int64_t> back{count};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};

  bool claim() { return claimed.fetch_add(1, std::memory_order_relaxed) < count; }

  void run(int64_t index) noexcept {
    if (failed.load(std::memory_order_relaxed)) return;
    inside_task = true;
    try {
      task(context, index);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    inside_task = false;
  }
};

// False if the condition did not come true in about the time that a sleeping thread takes to wake, a few times over.
bool spin_until(const auto& condition) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  while (!condition()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > 200us) return false;
    if (waited > 10us) std::this_thread::yield();  // perhaps to Python
  }
  return true;
}

// oneTBB's workers, which stay for a moment after a job and take the next one from here. Through its scheduler, each
// job would cost several microseconds, which is a tenth of a small convolution.
class Team {
 public:
  explicit Team(int threads) : arena_(threads), threads_(threads) {}

  void run(Job& job) {
    bool leads = false;
    for (int64_t front = 0; job.claim(); ++front) {
      if (!leads) leads = try_lead(job);  // another stream may have the helpers for now
      job.run(front);
    }
    if (!leads) return;
    posted_ = nullptr;
    if (!spin_until([&] { return visitors_ == 0; })) {
      for (int visitors = visitors_; visitors != 0; visitors = visitors_) visitors_.wait(visitors);
    }
    is_led_ = false;
  }

 private:
  bool try_lead(Job& job) {
    if (is_led_.exchange(true)) return false;
    posted_ = &job;
    while (helpers_ < std::min<int64_t>(threads_, job.count) - 1) {
      ++helpers_;
      arena_.enqueue([this] { help(); });
    }
    return true;
  }

  void help() {
    const auto has_job = [&] { return posted_ != nullptr; };
    while (true) {
      while (spin_until(has_job)) visit();
      --helpers_;
      if (!has_job()) return;  // or else its leader may have counted on this helper
      ++helpers_;
    }
  }

  // A job lives until it is withdrawn and has no visitor.
  void visit() {
    ++visitors_;
    if (Job* job = posted_) {
      const FloatMode own;
      job->mode.adopt();
      task_step = 1 - threads_;
      while (job->claim()) job->run(job->back.fetch_sub(1, std::memory_order_relaxed) - 1);
      own.adopt();
      posted_ = nullptr;
    }
    if (--visitors_ == 0) visitors_.notify_one();
  }

  alignas(64) std::atomic<Job*> posted_{nullptr};
  std::atomic<int> visitors_{0};
  std::atomic<int> helpers_{0};  // asked for, and not yet gone
  std::atomic<bool> is_led_{false};
  tbb::task_arena arena_;
  int threads_;
};

// Teams are never destroyed: another stream may still be using one when the thread count changes.
Team& team_of(int threads) {
  thread_local Team* last = nullptr;
  thread_local int last_threads = 0;
  if (last_threads != threads) {
    static std::mutex mutex;
    static auto* teams = new std::map<int, Team>;
    const std::scoped_lock lock(mutex);
    last = &teams->try_emplace(threads, threads).first->second;
    last_threads = threads;
  }
  return *last;
}

}  // namespace

const char* instruction_set() { return NPU_INSTRUCTION_SET; }

void set_thread_count(int count) { requested_threads.store(count, std::memory_order_relaxed); }

int thread_count() {
  static const int available = tbb::info::default_concurrency();
  const int requested = requested_threads.load(std::memory_order_relaxed);
  return requested > 0 ? std::min(requested, available) : available;
}

int threads_at_hand() { return inside_task ? 1 : thread_count(); }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  if (count == 1) return task(context, 0);
  const int threads = thread_count();
  if (inside_task || threads == 1 || count <= 0) {
    for (int64_t index = 0; index < count; ++index) task(context, index);
    return;
  }
  Job job{task, context, count};
  team_of(threads).run(job);
  if (job.failure) std::rethrow_exception(job.failure);
}

void run_tapered(int64_t count, int64_t most_parts, void (*task)(const void*, int64_t, Share), const void* context) {
  constexpr int64_t kMostParts = 4;
  const int64_t threads = threads_at_hand();
  const int64_t parts = threads == 1 ? 1 : std::clamp<int64_t>(most_parts, 1, kMostParts);
  // The last to be claimed are those where the caller meets the helpers.
  const int64_t divided = std::min(count, threads);
  const int64_t first = std::clamp<int64_t>((count / threads) - 1, 0, count - divided);
  const int64_t calls = count + (divided * (parts - 1));
  const auto call_at = [&](int64_t index) {
    const int64_t inside = std::clamp<int64_t>(index - first, 0, divided * parts);
    const bool is_divided = index >= first && inside < divided * parts;
    return std::pair{index - inside + (inside / parts), is_divided ? Share{inside % parts, parts} : Share{0, 1}};
  };
  parallel_tasks(calls, [&](int64_t index) {
    const int64_t next = index + (threads == 1 ? 1 : task_step);
    next_task = next >= 0 && next < calls ? std::optional(call_at(next)) : std::nullopt;
    const auto [whole, share] = call_at(index);
    task(context, whole, share);
  });
}

std::optional<std::pair<int64_t, Share>> likely_next_task() { return next_task; }

void run_ranges(int64_t size, int64_t grain, void (*range)(const void*, int64_t, int64_t), const void* context) {
  if (size <= 0) return;
  if (size < 2 * grain || inside_task) return range(context, 0, size);
  // Several ranges a thread, because the host's Python thread competes for the same cores.
  constexpr int64_t kRangesPerThread = 4;
  grain = std::max<int64_t>(grain, 1);
  const int64_t step = ceil_div(size, std::min(size / grain, kRangesPerThread * thread_count()));
  parallel_tapered(ceil_div(size, step), step / grain, [&](int64_t index, Share share) {
    const auto [begin, end] = share.of(index * step, std::min(size, (index + 1) * step));
    if (begin < end) range(context, begin, end);
  });
}

}  // namespace npu::kernels
