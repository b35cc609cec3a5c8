#pragma once

// Copies each output pixel's patch of the input, so that a plain layer in two dimensions is a matrix product.

#include "kernels/spatial/conv_layer.h"

namespace npu::kernels::spatial {

// The most that threads copy together before they multiply it.
constexpr int64_t kSharedPatchFloats = 1 << 20;

inline int64_t depth_of(const Filter& filter) { return filter.inputs * filter.taps; }

// Whether each plane of the output is a row of the product.
bool suits_planar_patches(const Layer& layer);
// target[channel][tap][pixel], for some channels and some rows of one image's output. Padding is not written.
void copy_planar_patches(const Layer& layer, int64_t image, Range channels, Range rows, void* target, int64_t pitch);

// Whether the channels are last, and each pixel of the output is a row of the product.
bool suits_interleaved_patches(const Layer& layer);
// target[pixel][tap][channel] in float32 or the input's dtype, for pixels that are counted through the batch. Rows need
// a vector to spare.
void copy_interleaved_patches(const Layer& layer, Range pixels, void* target, DType dtype, int64_t pitch);

}  // namespace npu::kernels::spatial
