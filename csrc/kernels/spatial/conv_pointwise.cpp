// A convolution with a kernel of one pixel is a plain matrix product.

#include <optional>

#include "kernels/amx/choice.h"
#include "kernels/gemm.h"
#include "kernels/simd.h"
#include "kernels/spatial/conv_layer.h"

namespace npu::kernels::spatial {
namespace {

// Each image as pixels by channels, if its pixels are evenly spaced.
std::optional<OutputMatrix> as_matrices(const Image& image) {
  int64_t pixels = 1;
  int64_t step = image.channels;
  for (int axis = kWidth; axis >= kDepth; --axis) {
    if (image.size[axis] == 1) continue;
    if (pixels == 1) step = image.stride[axis];
    if (image.stride[axis] != pixels * step) return std::nullopt;
    pixels *= image.size[axis];
  }
  return OutputMatrix{image.data, image.dtype, step, image.channel_stride, image.stride[0]};
}

Matrix read_only(const OutputMatrix& matrix) {
  return {matrix.data, matrix.dtype, matrix.row_stride, matrix.column_stride, matrix.batch_stride};
}

// Inputs by outputs.
OutputMatrix as_matrix(const Filter& filter) {
  return {filter.data, filter.dtype, filter.input_stride, filter.output_stride};
}

bool is_pointwise(const Layer& layer) {
  return layer.filter.taps == 1 && layer.filter.groups == 1 && layer.sliding.stride == Extent{1, 1, 1, 1} &&
         layer.sliding.padding == Extent{} && layer.input.size == layer.output.size;
}

bool is_planar(const Image& image) { return image.channel_stride != 1; }

bool prefers_direct(const Layer& layer, bool is_forward = false) {
  return (is_planar(layer.input) || is_planar(layer.output)) &&
         dense_strides(layer.input.size)[0] < least_planar_pixels(layer, is_forward);
}

void sum_over_images(const Layer& layer, const Matrix& input, const Matrix& output) {
  const Filter& filter = layer.filter;
  constexpr int64_t kSide = 256;
  const int64_t pitch = round_up(std::min(filter.outputs, kSide), kLanes);
  const int64_t cost = layer.positions() * filter.inputs * ceil_div(filter.outputs, kLanes);
  const GradientSplit split{pitch, std::min(filter.inputs, kSide), layer.input.size[0], cost / kTaskCost};
  sum_filter_gradient(filter, split, [&](const GradientPart& part, float* sums) {
    for (int64_t index = 0; index < part.boxes.count; ++index) {
      gemm_serial({.m = part.inputs.count,
                   .n = part.outputs.count,
                   .k = dense_strides(layer.input.size)[0],
                   .a = input.from(0, part.inputs.first, part.boxes.first + index).transposed(),
                   .b = output.from(0, part.outputs.first, part.boxes.first + index),
                   .out = {sums, DType::Float32, pitch},
                   .addend = {index > 0 ? sums : nullptr, DType::Float32, pitch}});
    }
  });
}

}  // namespace

bool pointwise_forward(const Layer& layer) {
  if (!is_pointwise(layer)) return false;
  const auto input = as_matrices(layer.input);
  const auto output = as_matrices(layer.output);
  const Filter& filter = layer.filter;
  const int64_t plane = dense_strides(layer.input.size)[0];
  if (!input || !output) return false;
  if (prefers_direct(layer, !layer.transposed) && !amx::suits(plane, filter.outputs, filter.inputs, filter.dtype))
    return false;
  gemm({.m = plane,
        .n = filter.outputs,
        .k = filter.inputs,
        .batch = layer.input.size[0],
        .a = read_only(*input),
        .b = read_only(as_matrix(filter)),
        .out = *output,
        .addend = {layer.bias},
        .epilogue = layer.epilogue},
       layer.packed);
  return true;
}

bool pointwise_filter_gradient(const Layer& layer) {
  if (!is_pointwise(layer)) return false;
  const auto input = as_matrices(layer.input);
  const auto output = as_matrices(layer.output);
  const auto is_one_matrix = [&](const OutputMatrix& matrices) {
    return (layer.input.size[0] == 1 ||
            matrices.batch_stride == dense_strides(layer.input.size)[0] * matrices.row_stride);
  };
  if (!input || !output || prefers_direct(layer)) return false;
  if (!is_one_matrix(*input) || !is_one_matrix(*output)) {
    sum_over_images(layer, read_only(*input), read_only(*output));
    return true;
  }
  gemm({.m = layer.filter.inputs,
        .n = layer.filter.outputs,
        .k = volume(layer.input.size),
        .a = read_only(*input).transposed(),
        .b = read_only(*output),
        .out = as_matrix(layer.filter)});
  return true;
}

}  // namespace npu::kernels::spatial
