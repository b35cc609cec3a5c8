#pragma once

#include <span>

#include "kernels/gemm.h"

namespace npu::kernels {

// Independent products with no epilogue. The sizes, and not the thread count, decide how each is summed.
NPU_KERNEL_API void gemm_each(std::span<const GemmParams> products);

}  // namespace npu::kernels
