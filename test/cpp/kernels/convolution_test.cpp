#include "kernels/spatial/convolution.h"

#include <gtest/gtest.h>

#include "buffer.h"

namespace npu::kernels::testing {
namespace {

struct Case {
  int64_t groups, inputs, outputs;  // channels are per group
  Extent size;
  Sliding sliding;
};

Image image_over(Buffer& buffer, int64_t channels, const Extent& size, bool channels_last) {
  Image image{buffer.data(), buffer.dtype(), channels, 1, size, dense_strides(size)};
  if (channels_last) {
    for (int64_t& stride : image.stride) stride *= channels;
  } else {
    image.channel_stride = image.stride[0];
    image.stride[0] *= channels;
  }
  return image;
}

Extent index_in(const Extent& size, int64_t flat) {
  const Extent stride = dense_strides(size);
  return {flat / stride[0], flat / stride[1] % size[1], flat / stride[2] % size[2], flat % size[3]};
}

// Calls `term(input, weight, output)` with the offsets of every product's three elements.
template <class Term>
void for_each_term(const Convolution& conv, const Term& term) {
  const int64_t outputs = conv.output.channels / conv.groups;
  for (int64_t flat = 0; flat < volume(conv.output.size) * volume(conv.sliding.kernel); ++flat) {
    const Extent pixel = index_in(conv.output.size, flat / volume(conv.sliding.kernel));
    const Extent tap = index_in(conv.sliding.kernel, flat % volume(conv.sliding.kernel));
    Extent source{};
    bool inside = true;
    for (int axis = 0; axis < kAxes; ++axis) {
      source[axis] = (pixel[axis] * conv.sliding.stride[axis]) + (tap[axis] * conv.sliding.dilation[axis]) -
                     conv.sliding.padding[axis];
      inside = inside && source[axis] >= 0 && source[axis] < conv.input.size[axis];
    }
    for (int64_t k = 0; inside && k < conv.output.channels; ++k) {
      const int64_t x =
          offset_of(source, conv.input.stride) + (k / outputs * conv.weight.channels * conv.input.channel_stride);
      const int64_t w = offset_of(tap, conv.weight.stride) + (k * conv.weight.stride[0]);
      const int64_t y = offset_of(pixel, conv.output.stride) + (k * conv.output.channel_stride);
      for (int64_t c = 0; c < conv.weight.channels; ++c) {
        term(x + (c * conv.input.channel_stride), w + (c * conv.weight.channel_stride), y);
      }
    }
  }
}

void expect_close(const Buffer& got, const std::vector<double>& want, const char* name) {
  double largest = 1;
  for (const double value : want) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  for (int64_t index = 0; index < got.size(); ++index) {
    if (std::isfinite(want[index])) {
      const double tolerance =
          (epsilon(got.dtype()) * std::abs(want[index])) + (40 * epsilon(DType::Float32) * largest);
      ASSERT_NEAR(got[index], want[index], tolerance) << name << " at " << index;
    } else {
      ASSERT_EQ(got[index], want[index]) << name << " at " << index;
    }
  }
}

void check(const Case& shape, DType dtype, bool channels_last, bool with_infinity = false) {
  const Sliding& sliding = shape.sliding;
  SCOPED_TRACE(::testing::PrintToString(std::tuple(shape.groups, shape.inputs, shape.outputs, shape.size,
                                                   sliding.kernel, sliding.stride, sliding.padding, sliding.dilation,
                                                   static_cast<int>(dtype), channels_last)));
  Extent output_size{};
  for (int axis = 0; axis < kAxes; ++axis) {
    const int64_t room =
        shape.size[axis] + (2 * sliding.padding[axis]) - (sliding.dilation[axis] * (sliding.kernel[axis] - 1)) - 1;
    output_size[axis] = (room / sliding.stride[axis]) + 1;
  }
  const int64_t inputs = shape.groups * shape.inputs;
  const int64_t outputs = shape.groups * shape.outputs;
  Extent weight_size = sliding.kernel;
  weight_size[0] = outputs;

  std::mt19937 engine(1);
  Buffer x = Buffer::random(dtype, inputs * volume(shape.size), engine);
  Buffer w = Buffer::random(dtype, shape.inputs * volume(weight_size), engine);
  Buffer dy = Buffer::random(dtype, outputs * volume(output_size), engine);
  const Buffer bias = Buffer::random(dtype, outputs, engine);
  if (with_infinity) x.set(x.size() / 3, HUGE_VAL);
  const auto convolution = [&](Buffer& input, Buffer& weight, Buffer& output) {
    return Convolution{image_over(input, inputs, shape.size, channels_last),
                       image_over(weight, shape.inputs, weight_size, channels_last),
                       image_over(output, outputs, output_size, channels_last), sliding, shape.groups};
  };

  const Convolution given = convolution(x, w, dy);
  const std::vector<double> xs = x.values(), ws = w.values(), dys = dy.values();
  std::vector<double> want_y(dy.size()), want_dx(x.size()), want_dw(w.size());
  for (int64_t index = 0; index < dy.size(); ++index) {
    want_y[index] = bias[index / given.output.channel_stride % outputs];
  }
  for_each_term(given, [&](int64_t input, int64_t weight, int64_t output) {
    want_y[output] += xs[input] * ws[weight];
    want_dx[input] += dys[output] * ws[weight];
    want_dw[weight] += xs[input] * dys[output];
  });

  Buffer y(dtype, dy.size()), dx(dtype, x.size()), dw(dtype, w.size());
  convolution_output(convolution(x, w, y), bias.data());
  convolution_input_gradient(convolution(dx, w, dy), nullptr);
  convolution_weight_gradient(convolution(x, dw, dy));
  expect_close(y, want_y, "output");
  expect_close(dx, want_dx, "input gradient");
  expect_close(dw, want_dw, "weight gradient");
}

Sliding square(int64_t kernel, int64_t stride, int64_t padding, int64_t dilation = 1) {
  return {{1, 1, kernel, kernel}, {1, 1, stride, stride}, {0, 0, padding, padding}, {1, 1, dilation, dilation}};
}

void check_layouts(const Case& shape) {
  check(shape, DType::Float32, false);
  check(shape, DType::Float32, true);
}

TEST(Convolution, RandomGeometries) {
  std::mt19937 engine(0);
  const auto between = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(engine); };
  for (int trial = 0; trial < 150; ++trial) {
    Case shape{between(1, 3), between(1, 19), between(1, 19), {between(1, 2), 1, 1, 1}, {}};
    if (trial % 4 == 0) shape = {between(1, 40), 1, 1, shape.size, {}};
    const int axes = 1 + (trial % 3);
    for (int axis = kAxes - axes; axis < kAxes; ++axis) {
      Sliding& sliding = shape.sliding;
      sliding.kernel[axis] = between(1, 6 - axes);
      sliding.stride[axis] = between(1, 4);
      sliding.padding[axis] = between(0, 5 - axes);
      sliding.dilation[axis] = between(1, axes == 1 ? 30 : 3);
      const int64_t least = (sliding.dilation[axis] * (sliding.kernel[axis] - 1)) + 1 - (2 * sliding.padding[axis]);
      shape.size[axis] = std::max<int64_t>(least, 1) + between(0, 30 / axes / axes);
    }
    check(shape, kComputeTypes[between(0, 2)], between(0, 1) == 1);
  }
}

TEST(Convolution, ManyBoxesAndPanels) {
  check_layouts({1, 3, 20, {2, 1, 37, 270}, square(3, 2, 1)});
  check_layouts({1, 70, 131, {1, 1, 7, 6}, square(3, 2, 1)});
  check_layouts({1, 21, 3, {2, 1, 30, 35}, square(3, 1, 1)});
  check_layouts({1, 300, 17, {2, 1, 5, 9}, square(1, 2, 0)});
}

TEST(Convolution, Pointwise) {
  check_layouts({1, 33, 18, {3, 1, 15, 17}, square(1, 1, 0)});
  check_layouts({2, 17, 40, {2, 1, 3, 3}, square(1, 1, 0)});
  check({2, 17, 20, {2, 1, 16, 16}, square(1, 1, 0)}, DType::Float16, false);
  check({1, 20, 17, {1, 1, 20, 13}, square(1, 1, 0)}, DType::BFloat16, true);
}

TEST(Convolution, Depthwise) {
  check_layouts({19, 1, 1, {2, 1, 40, 37}, square(3, 1, 1)});
  check_layouts({70, 1, 1, {2, 1, 13, 13}, square(5, 2, 2)});
  check_layouts({18, 4, 3, {2, 1, 9, 11}, square(3, 2, 1)});
  check_layouts({5, 1, 2, {1, 1, 9, 11}, square(3, 1, 1)});
}

TEST(Convolution, DepthwiseStripsAtEveryBorder) {
  std::mt19937 engine(2);
  const auto between = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(engine); };
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t kernel = 3 + (2 * (trial % 3));
    Case shape{between(2, 37),
               1,
               1,
               {between(1, 2), 1, between(1, trial % 7 == 0 ? 70 : 12), between(1, 37)},
               square(kernel, between(1, 2), kernel / 2)};
    const bool is_last = trial % 2 == 0;
    shape.sliding.kernel[is_last ? kHeight : kWidth] = between(1, 4);
    for (const int axis : {kHeight, kWidth}) {
      shape.sliding.padding[axis] = between(0, kernel);
      shape.size[axis] = std::max(shape.size[axis], shape.sliding.kernel[axis]);
    }
    check(shape, kComputeTypes[between(0, 2)], is_last);
  }
  check({128, 1, 1, {2, 1, 35, 5}, square(5, 1, 2)}, DType::Float32, true);
  check({256, 1, 1, {1, 1, 9, 6}, square(5, 2, 1)}, DType::BFloat16, true);
}

TEST(Convolution, ProductsOfPatches) {
  check_layouts({1, 3, 33, {2, 1, 50, 91}, square(3, 2, 1)});
  check_layouts({1, 3, 40, {1, 1, 93, 97}, square(4, 4, 0)});
  check_layouts({1, 91, 85, {1, 1, 13, 15}, square(3, 2, 1)});
  check_layouts({1, 5, 32, {2, 1, 9, 70}, square(2, 1, 3, 2)});
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    for (const bool is_last : {false, true}) {
      check({1, 7, 35, {1, 1, 47, 49}, square(3, 2, 1)}, dtype, is_last);
      check({1, 19, 18, {2, 1, 15, 16}, square(1, 2, 0)}, dtype, is_last);
    }
  }
}

TEST(Convolution, ShapesThatSuitAmx) {
  const Case shapes[] = {{1, 9, 97, {1, 1, 41, 71}, square(3, 2, 1)},  {1, 150, 130, {3, 1, 9, 12}, square(3, 2, 1)},
                         {1, 70, 101, {5, 1, 5, 7}, square(1, 1, 0)},  {1, 81, 83, {2, 1, 6, 11}, square(3, 1, 3, 2)},
                         {1, 64, 65, {1, 1, 17, 18}, square(3, 1, 0)}, {1, 3, 80, {2, 1, 67, 70}, square(6, 5, 0)},
                         {1, 1, 96, {1, 1, 30, 33}, square(9, 2, 4)}};
  for (const Case& shape : shapes) {
    for (int variant = 0; variant < 6; ++variant) check(shape, kComputeTypes[variant / 2], variant % 2 == 0);
  }
  check({1, 90, 100, {1, 1, 20, 20}, square(2, 2, 0)}, DType::Float32, false, true);
  check({1, 90, 100, {1, 1, 20, 20}, square(2, 2, 0)}, DType::Float16, true, true);
}

TEST(Convolution, Winograd) {
  check_layouts({1, 35, 33, {3, 1, 15, 23}, square(3, 1, 1)});
  check_layouts({1, 67, 70, {2, 1, 8, 7}, square(3, 1, 1)});
  check({2, 32, 32, {1, 1, 18, 18}, square(3, 1, 0)}, DType::Float16, false);
  check({1, 32, 48, {1, 1, 12, 12}, square(3, 1, 3)}, DType::BFloat16, true);
}

TEST(Convolution, WinogradAtOtherKernelSizesAndStrides) {
  check({1, 48, 48, {1, 1, 24, 24}, square(2, 1, 1)}, DType::Float32, false);
  check({1, 24, 32, {1, 1, 13, 12}, square(4, 1, 2)}, DType::Float32, true);
  check({1, 20, 17, {2, 1, 9, 12}, square(5, 1, 2)}, DType::Float32, false);
  check({1, 30, 32, {2, 1, 27, 18}, square(4, 2, 1)}, DType::Float32, false);
  check({1, 32, 19, {2, 1, 22, 23}, square(5, 2, 2)}, DType::Float32, true);
  check({1, 3, 64, {1, 1, 47, 36}, square(7, 2, 3)}, DType::Float32, false);
}

TEST(Convolution, InfinityReachesOnlyTheOutputsThatReadIt) {
  check({1, 32, 32, {1, 1, 18, 18}, square(3, 1, 0)}, DType::Float32, false, true);
}

TEST(Convolution, HugeDilationNeedsNoHugeWindow) {
  check_layouts({1, 4, 5, {1, 1, 6, 6}, square(3, 1, 100000, 100000)});
}

}  // namespace
}  // namespace npu::kernels::testing
