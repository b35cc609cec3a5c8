#pragma once

#include "kernels/types.h"

namespace npu::kernels::amx {

// It is allowed unless this says otherwise, which it may only while no kernel runs.
NPU_KERNEL_API void allow(bool is_allowed);

// Whether it is allowed, this library and the CPU have AMX, Linux grants it, and it is faster than the vectors.
NPU_KERNEL_API bool is_used();

// Whether it is used, and is the fastest way to a product of these sizes. Never if one is zero.
NPU_KERNEL_API bool suits(int64_t m, int64_t n, int64_t k, DType dtype);

}  // namespace npu::kernels::amx
