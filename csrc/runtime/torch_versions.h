#pragma once

// Every difference between the supported versions of torch that the C++ code depends on.

#include <c10/core/Allocator.h>
#include <c10/core/ScalarType.h>
#include <c10/core/Stream.h>
#include <c10/core/SymBool.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

// aten::mm.dtype and its like, which are behind out_dtype=
#define NPU_TORCH_HAS_PRODUCTS_WITH_DTYPE (TORCH_VERSION_MINOR >= 8)

// c10::DeviceAllocator, which is behind torch.accelerator's memory statistics
#define NPU_TORCH_HAS_DEVICE_ALLOCATOR (TORCH_VERSION_MINOR >= 9)

// aten::_fused_rms_norm with two results, and its derivative
#define NPU_TORCH_HAS_FUSED_RMS_NORM (TORCH_VERSION_MINOR >= 9)

// aten::_grouped_mm on every device, and ATen/native/GroupedMMUtils.h
#define NPU_TORCH_HAS_GROUPED_MM (TORCH_VERSION_MINOR >= 9)

// torch/csrc/jit/serialization/pickler_helper.h, split from pickler.h
#define NPU_TORCH_HAS_PICKLER_HELPER (TORCH_VERSION_MINOR >= 9)

// c10d::Backend::Options::global_ranks_in_group
#define NPU_TORCH_OPTIONS_HAVE_RANKS (TORCH_VERSION_MINOR >= 9)

// c10::DeviceCapability
#define NPU_TORCH_HAS_DEVICE_CAPABILITY (TORCH_VERSION_MINOR >= 10)

// at::HostAllocator, with statistics that tell active blocks from cached ones
#define NPU_TORCH_HAS_HOST_ALLOCATOR (TORCH_VERSION_MINOR >= 10)

// at::GraphImplInterface, which is behind torch.accelerator.Graph
#define NPU_TORCH_HAS_ACCELERATOR_GRAPH (TORCH_VERSION_MINOR >= 12)

// REGISTER_PRIVATEUSE1_PROFILER
#define NPU_TORCH_HAS_PROFILER_REGISTRY (TORCH_VERSION_MINOR >= 12)

// c10d::Backend::gather_single
#define NPU_TORCH_HAS_GATHER_SINGLE (TORCH_VERSION_MINOR >= 14)

// DeviceGuardImplInterface::waitStream
#define NPU_TORCH_GUARD_ORDERS_STREAMS (TORCH_VERSION_MINOR >= 16)

// For a method that torch's interface gained in that version.
#if TORCH_VERSION_MINOR >= 9
#define NPU_OVERRIDE_SINCE_2_9 override
#else
#define NPU_OVERRIDE_SINCE_2_9
#endif
#if TORCH_VERSION_MINOR >= 10
#define NPU_OVERRIDE_SINCE_2_10 override
#else
#define NPU_OVERRIDE_SINCE_2_10
#endif
#if TORCH_VERSION_MINOR >= 11
#define NPU_OVERRIDE_SINCE_2_11 override
#else
#define NPU_OVERRIDE_SINCE_2_11
#endif
#if TORCH_VERSION_MINOR >= 12
#define NPU_OVERRIDE_SINCE_2_12 override
#else
#define NPU_OVERRIDE_SINCE_2_12
#endif

#if NPU_TORCH_HAS_DEVICE_ALLOCATOR
#include <c10/core/CachingDeviceAllocator.h>
#endif
#if NPU_TORCH_HAS_HOST_ALLOCATOR
#include <ATen/core/CachingHostAllocator.h>
#endif

namespace npu::runtime {

#if NPU_TORCH_HAS_DEVICE_ALLOCATOR
using DeviceAllocator = c10::DeviceAllocator;
#else
using DeviceAllocator = c10::Allocator;
#endif

#if NPU_TORCH_HAS_HOST_ALLOCATOR
using HostAllocator = at::HostAllocator;
using HostStats = at::HostStats;
#else
struct HostStats {
  c10::CachingAllocator::Stat allocations, allocated_bytes, active_requests, active_bytes;
  int64_t num_host_alloc = 0;
  int64_t num_host_free = 0;
};

struct HostAllocator : c10::Allocator {
  virtual bool record_event(void* address, void* context, c10::Stream stream) = 0;
  virtual void empty_cache() = 0;
  virtual HostStats get_stats() = 0;
  virtual void reset_accumulated_stats() = 0;
  virtual void reset_peak_stats() = 0;
};
#endif

// False where the condition depends on a traced program's data.
inline bool guard_or_false(const c10::SymBool& condition) {
#if TORCH_VERSION_MINOR >= 8
  return TORCH_GUARD_OR_FALSE(condition);
#else
  return condition.has_hint() && condition.guard_bool(__FILE__, __LINE__);
#endif
}

inline bool is_timed(c10::EventFlag flag) {
#if TORCH_VERSION_MINOR >= 16
  return flag & c10::EventFlag::TIMING;
#else
  return flag == c10::EventFlag::BACKEND_DEFAULT;
#endif
}

inline bool is_float4([[maybe_unused]] c10::ScalarType dtype) {
#if TORCH_VERSION_MINOR >= 8
  return dtype == c10::kFloat4_e2m1fn_x2;
#else
  return false;
#endif
}

// Before 2.8 only some collectives' options say so, and the callers of the others always wait.
template <class Options>
bool caller_will_wait(const Options& options) {
  if constexpr (requires { options.asyncOp; }) return options.asyncOp;
  return true;
}

}  // namespace npu::runtime
