#pragma once

#include <span>

#include "kernels/loop.h"

namespace npu::kernels {

// A strided copy. A source whose strides are all zero makes it a fill.
struct CopyParams {
  LoopShape shape;
  void* target;
  const void* source;
  LoopStrides target_strides;
  LoopStrides source_strides;
  // With equal dtypes nothing is converted, and any element of this size (1, 2, 4, 8 or 16 bytes) will do.
  int64_t element_size;
  DType target_type = DType::UInt8;
  DType source_type = DType::UInt8;
};

// The copies must be independent of each other.
NPU_KERNEL_API void copy(std::span<const CopyParams> copies);

// Contiguous rows from a patch of a compute dtype whose columns are contiguous, and `source_stride` apart.
void transpose_patch(void* target, const void* source, int64_t source_stride, DType dtype, Patch patch);

}  // namespace npu::kernels
