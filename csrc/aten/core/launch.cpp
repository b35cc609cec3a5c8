#include "aten/core/launch.h"

#include <ATen/Parallel.h>

#include "aten/core/storage_bounds.h"
#include "driver/cost.h"
#include "driver/host.h"
#include "driver/machine.h"
#include "kernels/amx/choice.h"
#include "kernels/parallel.h"
#include "runtime/streams.h"

namespace npu::aten {
namespace {

constexpr int64_t kBytesPerNanosecond = 32;
constexpr int64_t kFlopsPerNanosecond = 64;

bool is_present(const Use& use) { return use.tensor != nullptr && use.tensor->defined(); }

// torch.set_num_threads changes only its caller's count, and later threads inherit the last one set, which may be the
// 1 of a DataLoader's pinning thread. So another thread's count is followed only when it changes, or is the only one.
void follow_thread_count() {
  static std::atomic<bool> ever_followed{false};
  thread_local int last_seen = 0;
  const int count = at::get_num_threads();
  const int before = std::exchange(last_seen, count);
  if (count == before) return;
  if (before == 0) kernels::amx::allow(!driver::started_settings().amx_forbidden);
  if (!ever_followed.exchange(true) || before != 0 || driver::on_main_thread()) kernels::set_thread_count(count);
}

}  // namespace

driver::Access describe(const at::TensorBase& tensor, uint8_t touch) {
  return {.address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()),
          .element_size = tensor.element_size(),
          .sizes = tensor.sizes().vec(),
          .strides = tensor.strides().vec(),
          .touch = touch,
          .dtype = static_cast<int8_t>(tensor.scalar_type()),
          .on_host = !on_npu(tensor)};
}

void raise_mixed_devices(const char* name, c10::Device first, c10::Device second) {
  TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two devices, ", first, " and ",
              second, "! (in ", name, ")");
}

Placement place(const char* name, c10::ArrayRef<Use> uses, Arithmetic arithmetic) {
  std::optional<c10::Device> device;
  int64_t bytes = 0;
  for (const Use& use : uses) {
    if (!is_present(use)) continue;
    if (!device) device = use.tensor->device();
    if (use.tensor->device() != *device) raise_mixed_devices(name, *device, use.tensor->device());
    check_storage_holds(*use.tensor, name);
    if ((use.touch & driver::kPartial) == 0) bytes += use.tensor->numel() * use.tensor->element_size();
  }
  TORCH_INTERNAL_ASSERT(device && device->is_privateuseone(), name, " was launched without an npu tensor");
  follow_thread_count();
  return {runtime::current_queue(device->index()),
          (bytes / kBytesPerNanosecond) + (arithmetic.operations / kFlopsPerNanosecond), arithmetic};
}

void launch_command(const Placement& placement, const char* name, c10::ArrayRef<Use> uses, std::function<void()> run) {
  driver::Command command{.name = name, .run = std::move(run), .host_time = placement.host_time};
  const bool is_observed = driver::any_observer.load(std::memory_order_relaxed) || placement.queue.is_capturing();
  if (driver::wants_accesses(placement.queue)) {
    for (const Use& use : uses) {
      const bool matters = is_observed || (use.touch & driver::kWrite) != 0;  // frozen weights ask only for writes
      if (matters && is_present(use) && use.tensor->numel() > 0)
        command.accesses.push_back(describe(*use.tensor, use.touch));
    }
  }
  if (is_observed) {
    const Arithmetic& stated = placement.arithmetic;
    command.cost = driver::cost_of(command.accesses, stated.unit, stated.operations, stated.selected_bytes);
  }
  driver::launch(placement.queue, std::move(command));
}

}  // namespace npu::aten
