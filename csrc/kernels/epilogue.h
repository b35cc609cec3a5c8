#pragma once

#include <functional>

#include "kernels/elementwise.h"
#include "kernels/typed_array.h"

namespace npu::kernels {

// The operators that follow a product or a convolution, applied to each part of its result while that is in the cache:
//   activation((result - centre) * slope + offset + residual)
// Each stage is rounded to the dtype, so the bits are those of the separate operators.
struct Epilogue {
  void* result;  // dense: [any, channels, plane]
  DType dtype;
  int64_t channels;
  int64_t plane = 1;
  const float* centre = nullptr;  // all three or none, with one for each channel
  const float* slope = nullptr;
  const float* offset = nullptr;
  const void* residual = nullptr;  // laid out as the result
  const ElementwiseFunction* activation = nullptr;
  std::array<float, kMaxArity - 1> numbers{};  // its arguments after the first

  // A row is a plane, or with planes of one element, a pixel's channels.
  int64_t row_length() const { return plane > 1 ? plane : channels; }

  const void* residual_at(const void* element) const {
    return static_cast<const char*>(residual) + (static_cast<const char*>(element) - static_cast<const char*>(result));
  }

  // To parts of `rows` successive rows, each `columns` long, from the element at `corner`.
  void apply(void* corner, int64_t rows, int64_t columns) const;
  void apply_to_all(int64_t elements) const;
  // The activation alone. The target may be the source.
  void activate(float* target, const float* source, int64_t count) const;
};

// A batch norm in evaluation, or any part of one.
struct ChannelScaling {
  TypedInput mean;
  TypedInput variance;
  TypedInput scale;
  TypedInput shift;
  float epsilon;
};

// Calls `body` on the epilogue with that as its first stage.
NPU_KERNEL_API void with_scaling(Epilogue epilogue, const ChannelScaling& scaling,
                                 const std::function<void(const Epilogue&)>& body);

}  // namespace npu::kernels
