#include "aten/ops/list_passes.h"

#include <map>
#include <mutex>

namespace npu::aten {
namespace {

class JoinedPasses {
 public:
  // Takes the pass only if it gives the same result as a step of one program.
  bool join(kernels::ListPass& pass) {
    const std::scoped_lock lock(mutex_);
    if (closed_) return false;
    const auto same_size = [](const kernels::ElementwiseLoop& a, const kernels::ElementwiseLoop& b) {
      return a.shape.elements() == b.shape.elements();
    };
    values_ += pass.loops.front().operands.size() + 1;
    closed_ = values_ > kernels::kMaxProgramValues ||
              !(passes_.empty() || std::ranges::equal(pass.loops, passes_.front().loops, same_size)) || !claim(pass);
    if (closed_) return false;
    passes_.push_back(std::move(pass));
    return true;
  }

  void run() {
    {
      const std::scoped_lock lock(mutex_);
      closed_ = true;
    }
    kernels::elementwise_in_turn(std::exchange(passes_, {}));
  }

 private:
  struct Array {
    uintptr_t end;
    size_t item;
    kernels::DType dtype;
  };

  // Any two operands must be the same array of the same item, or apart.
  bool claim(const kernels::ListPass& pass) {
    for (size_t item = 0; item < pass.loops.size(); ++item) {
      const kernels::ElementwiseLoop& loop = pass.loops[item];
      const int64_t elements = loop.shape.elements();
      if (loop.integer || !kernels::is_compute_type(loop.operands[pass.step.output].dtype)) return false;
      for (const kernels::Operand& operand : loop.operands) {
        if (operand.data == nullptr || elements == 0) continue;
        if (loop.shape.dims != 1 || operand.strides[0] != 1) return false;
        const auto begin = reinterpret_cast<uintptr_t>(operand.data);
        const uintptr_t end = begin + (elements * kernels::size_of(operand.dtype));
        const auto at = arrays_.try_emplace(begin, Array{end, item, operand.dtype}).first;
        if (at->second.end != end || at->second.item != item || at->second.dtype != operand.dtype) return false;
        if (at != arrays_.begin() && std::prev(at)->second.end > begin) return false;
        if (std::next(at) != arrays_.end() && std::next(at)->first < end) return false;
      }
    }
    return true;
  }

  std::mutex mutex_;
  bool closed_ = false;
  size_t values_ = 0;  // at least as many as the program will have
  std::vector<kernels::ListPass> passes_;
  std::map<uintptr_t, Array> arrays_;
};

struct LastPasses {
  std::weak_ptr<JoinedPasses> passes;
  const driver::Queue* queue = nullptr;
  uint64_t position = 0;
};

}  // namespace

void launch_list_pass(const char* name, c10::ArrayRef<Use> uses, kernels::ListPass pass) {
  thread_local LastPasses last;
  const Placement placement = place(name, uses, {});
  driver::Queue& queue = placement.queue;
  if (placement.host_time > driver::kLongestInlineTime && !driver::wants_accesses(queue)) {
    const uint64_t position = queue.position();
    std::shared_ptr<JoinedPasses> passes = last.passes.lock();
    if (passes && last.queue == &queue && last.position == position && passes->join(pass)) {
      return driver::count_launch(driver::Path::Native, name);
    }
    passes = std::make_shared<JoinedPasses>();
    if (passes->join(pass)) {
      // If another thread's command comes first, the queue is never found at this position.
      last = {passes, &queue, position + 1};
      return launch_command(placement, name, uses, [passes] { passes->run(); });
    }
  }
  launch(placement, name, uses, [pass = std::move(pass)] { kernels::elementwise({&pass.step, 1}, pass.loops); });
}

}  // namespace npu::aten
