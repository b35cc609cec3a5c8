// Chooses an algorithm, from the shapes alone.

#include "kernels/spatial/convolution.h"

#include "kernels/scratch.h"
#include "kernels/simd.h"
#include "kernels/spatial/conv_layer.h"

namespace npu::kernels {
namespace {

using spatial::Filter;
using spatial::Layer;

Layer layer_of(const Convolution& convolution) {
  const Image& weight = convolution.weight;
  const int64_t outputs = weight.size[0] / convolution.groups;
  int64_t tap_stride = 1;
  for (int axis = kDepth; axis <= kWidth; ++axis) {
    if (weight.size[axis] > 1) tap_stride = weight.stride[axis];
  }
  const Filter filter{.data = weight.data,
                      .dtype = weight.dtype,
                      .groups = convolution.groups,
                      .group_stride = outputs * weight.stride[0],
                      .outputs = outputs,
                      .output_stride = weight.stride[0],
                      .inputs = weight.channels,
                      .input_stride = weight.channel_stride,
                      .taps = volume(convolution.sliding.kernel),
                      .tap_stride = tap_stride};
  return {convolution.input, filter, convolution.output, convolution.sliding, false, nullptr};
}

Layer reversed(Layer layer) {
  std::swap(layer.input, layer.output);
  std::swap(layer.filter.inputs, layer.filter.outputs);
  std::swap(layer.filter.input_stride, layer.filter.output_stride);
  layer.transposed = !layer.transposed;
  return layer;
}

void forward(Layer layer, const void* bias, const Epilogue* epilogue, PackedWeight* packed) {
  layer.epilogue = epilogue;
  layer.packed = packed;
  const int64_t channels = layer.output.channels;
  const Scratch<float> wide_bias(bias != nullptr ? channels : 0);
  if (bias != nullptr) {
    spatial::stage(spatial::flat_block(const_cast<void*>(bias), layer.filter.dtype, channels), wide_bias.data());
    layer.bias = wide_bias.data();
  }
  if (direct_depthwise_forward(layer)) return;
  if (has_narrow_groups(layer.filter)) return depthwise_forward(layer);
  if (tiles_forward(layer) || pointwise_forward(layer) || (winograd_pays(layer) && winograd_forward(layer)) ||
      patches_forward(layer))
    return;
  direct_forward(layer);
}

}  // namespace

void convolution_output(const Convolution& convolution, const void* bias, const Epilogue* epilogue,
                        PackedWeight* packed) {
  forward(layer_of(convolution), bias, epilogue, packed);
}

void convolution_input_gradient(const Convolution& convolution, const void* bias, const Epilogue* epilogue,
                                PackedWeight* packed) {
  forward(reversed(layer_of(convolution)), bias, epilogue, packed);
}

void convolution_weight_gradient(const Convolution& convolution) {
  const Layer layer = layer_of(convolution);
  const Filter& filter = layer.filter;
  if (has_narrow_groups(filter)) return depthwise_filter_gradient(layer);
  if (pointwise_filter_gradient(layer) || (winograd_pays(layer) && winograd_filter_gradient(layer))) return;
  // The reversed layer has the same gradient, with the input channels in the lanes.
  const int64_t cost = filter.inputs * ceil_div(filter.outputs, kLanes);
  const int64_t reversed_cost = filter.outputs * ceil_div(filter.inputs, kLanes);
  direct_filter_gradient(4 * reversed_cost <= 3 * cost ? reversed(layer) : layer);
}

}  // namespace npu::kernels
