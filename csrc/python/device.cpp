// Devices, streams, generators and memory: what some supported torch's torch.accelerator lacks.

#include <c10/core/Event.h>
#include <torch/csrc/Event.h>
#include <torch/csrc/Generator.h>

#include "aten/core/formats.h"
#include "checks/memory_history.h"
#include "driver/launch.h"
#include "driver/machine.h"
#include "kernels/amx/choice.h"
#include "kernels/parallel.h"
#include "kernels/types.h"
#include "python/bindings.h"
#include "runtime/allocator.h"
#include "runtime/generator.h"
#include "runtime/pinned.h"
#include "runtime/streams.h"

namespace npu::python {
namespace {

using namespace py::literals;
using runtime::BlockCache;

// Starts nothing.
driver::Settings current_settings() {
  return driver::is_started() ? driver::started_settings() : driver::read_settings();
}

py::list describe_segments(c10::DeviceIndex device) {
  py::list segments;
  for (const BlockCache::Segment& segment : runtime::block_cache(device).snapshot()) {
    py::list blocks;
    for (const BlockCache::Block& block : segment.blocks) {
      const bool free = block.state == BlockCache::State::Free;
      const char* active = block.state == BlockCache::State::Allocated ? "active_allocated" : "active_pending_free";
      blocks.append(py::dict("address"_a = block.address, "size"_a = block.size,
                             "requested_size"_a = free ? 0 : block.requested, "state"_a = free ? "inactive" : active));
    }
    segments.append(py::dict("stream"_a = segment.stream, "segment_pool_id"_a = segment.pool,
                             "segment_type"_a = segment.small ? "small" : "large", "blocks"_a = blocks));
  }
  return segments;
}

py::list describe_events(const std::vector<checks::MemoryEvent>& events) {
  py::list described;
  for (const checks::MemoryEvent& event : events) {
    py::list frames;
    for (const checks::Frame* frame : {event.place.library, event.place.user}) {
      if (frame != nullptr)
        frames.append(py::make_tuple(py::bytes(frame->file), frame->line, py::bytes(frame->function)));
    }
    described.append(py::dict("action"_a = event.frees ? "free_completed" : "alloc", "device"_a = event.device,
                              "stream"_a = event.stream, "addr"_a = event.address, "size"_a = event.size,
                              "time_us"_a = event.microseconds, "frames"_a = frames));
  }
  return described;
}

py::dict describe_stat(const c10::CachingAllocator::Stat& stat) {
  return py::dict("current"_a = stat.current, "peak"_a = stat.peak, "allocated"_a = stat.allocated,
                  "freed"_a = stat.freed);
}

py::dict describe_device_memory(c10::DeviceIndex device) {
  const runtime::DeviceStats stats = runtime::memory_stats(device);
  py::dict described("num_alloc_retries"_a = stats.num_alloc_retries, "num_ooms"_a = stats.num_ooms,
                     "max_split_size"_a = stats.max_split_size, "num_sync_all_streams"_a = stats.num_sync_all_streams,
                     "num_device_alloc"_a = stats.num_device_alloc, "num_device_free"_a = stats.num_device_free,
                     "oversize_allocations"_a = describe_stat(stats.oversize_allocations),
                     "oversize_segments"_a = describe_stat(stats.oversize_segments));
  const auto add = [&](const char* name, const c10::CachingAllocator::StatArray& pools) {
    described[name] = py::dict("all"_a = describe_stat(pools[0]), "small_pool"_a = describe_stat(pools[1]),
                               "large_pool"_a = describe_stat(pools[2]));
  };
  add("allocation", stats.allocation);
  add("segment", stats.segment);
  add("active", stats.active);
  add("inactive_split", stats.inactive_split);
  add("allocated_bytes", stats.allocated_bytes);
  add("reserved_bytes", stats.reserved_bytes);
  add("active_bytes", stats.active_bytes);
  add("inactive_split_bytes", stats.inactive_split_bytes);
  add("requested_bytes", stats.requested_bytes);
  return described;
}

py::dict describe_host_memory() {
  const runtime::HostStats stats = runtime::pinned_allocator()->get_stats();
  return py::dict(
      "allocations"_a = describe_stat(stats.allocations), "allocated_bytes"_a = describe_stat(stats.allocated_bytes),
      "active_requests"_a = describe_stat(stats.active_requests), "active_bytes"_a = describe_stat(stats.active_bytes),
      "num_host_alloc"_a = stats.num_host_alloc, "num_host_free"_a = stats.num_host_free);
}

void bind_machine(py::module_& module) {
  module.attr("MAX_DEVICES") = driver::kMaxDevices;
  module.def("device_count", driver::device_count);
  module.def("check_device", driver::check_device);
  module.def("start", [] { driver::started_settings(); });
  module.def("is_started", driver::is_started);
  module.def("is_in_bad_fork", driver::is_in_bad_fork);
  module.def("visible_devices", [] { return current_settings().physical_ids; });
  module.def("capacity", [] { return current_settings().capacity; });
  module.def("instruction_set", kernels::instruction_set);
  module.def("uses_amx", kernels::amx::is_used);
  module.def("kernel_thread_count", kernels::thread_count);
  module.def("launch_counts", [] {
    return py::dict("native"_a = driver::launch_counts(driver::Path::Native),
                    "library"_a = driver::launch_counts(driver::Path::Library),
                    "communication"_a = driver::launch_counts(driver::Path::Communication));
  });
}

void bind_streams(py::module_& module) {
  module.def("current_device", [] { return static_cast<int>(runtime::current_device()); });
  module.def("set_device", runtime::set_current_device);
  module.def("current_stream_id", [](c10::DeviceIndex device) { return runtime::current_stream(device).id(); });
  module.def("set_stream", [](int device, int64_t id) { runtime::set_current_queue(driver::queue_of(device, id)); });
  module.def("stream_handle",
             [](int device, int64_t id) { return reinterpret_cast<uintptr_t>(&driver::queue_of(device, id)); });
  module.def("stream_priority",
             [](int64_t id) { return driver::pool_of(id) == driver::QueuePool::HighPriority ? -1 : 0; });
  module.def("is_busy",
             [](int device) { return !std::ranges::all_of(driver::queues_in_use(device), &driver::Queue::idle); });
  // torch.Event's own method refuses subclasses.
  module.def("elapsed_time", [](py::handle start, py::handle end) {
    TORCH_CHECK_TYPE(THPEvent_Check(start.ptr()) && THPEvent_Check(end.ptr()), "elapsed_time takes two events.");
    // As on Ascend. c10 would refuse events that have not happened.
    for (const py::handle event : {start, end}) reinterpret_cast<THPEvent*>(event.ptr())->event.synchronize();
    return reinterpret_cast<THPEvent*>(start.ptr())->event.elapsedTime(reinterpret_cast<THPEvent*>(end.ptr())->event);
  });
  module.def("sleep", [](int64_t nanoseconds) {
    driver::launch_sleep(runtime::current_queue(runtime::current_device()), std::chrono::nanoseconds(nanoseconds));
  });
  module.def("sync_debug_mode", [] { return static_cast<int>(runtime::sync_debug_mode()); });
  module.def("set_sync_debug_mode",
             [](int mode) { runtime::set_sync_debug_mode(static_cast<runtime::SyncDebugMode>(mode)); });
  module.def("default_generator", [](c10::DeviceIndex device) { return runtime::default_generator(device); });
}

void bind_memory(py::module_& module) {
  module.def("memory_stats", describe_device_memory);
  module.def("free_and_total_bytes", runtime::free_and_total_bytes);
  module.def("reset_peak_memory_stats", [](c10::DeviceIndex device) { runtime::block_cache(device).reset_peaks(); });
  module.def("reset_accumulated_memory_stats",
             [](c10::DeviceIndex device) { runtime::block_cache(device).reset_totals(); });
  module.def("empty_cache", runtime::empty_caches, py::call_guard<py::gil_scoped_release>());
  module.def("memory_segments", describe_segments);
  module.def("set_memory_limit",
             [](c10::DeviceIndex device, size_t bytes) { runtime::block_cache(device).set_limit(bytes); });
  module.def("empty_host_cache", [] { runtime::pinned_allocator()->empty_cache(); });
  module.def("start_memory_history", checks::start_memory_history);
  module.def("stop_memory_history", checks::stop_memory_history);
  module.def("memory_events", [] { return describe_events(checks::memory_history().events); });
  module.def("live_allocations", [] { return describe_events(checks::memory_history().live); });
  module.def("host_memory_stats", describe_host_memory);
  module.def("reset_peak_host_memory_stats", [] { runtime::pinned_allocator()->reset_peak_stats(); });
  module.def("reset_accumulated_host_memory_stats", [] { runtime::pinned_allocator()->reset_accumulated_stats(); });
  module.def("format_of", aten::format_of);
  module.def("set_format", aten::set_format);
  module.def("metadata_of", aten::metadata_of);
  module.def("set_metadata", aten::set_metadata);
}

const Bindings device_bindings([](py::module_& module) {
  bind_machine(module);
  bind_streams(module);
  bind_memory(module);
});

}  // namespace
}  // namespace npu::python
