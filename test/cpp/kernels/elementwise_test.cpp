#include "kernels/elementwise.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <numbers>
#include <numeric>

#include "buffer.h"
#include "kernels/copy.h"

namespace npu::kernels::testing {
namespace {

using Values = const double*;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double normal_below(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }
double gelu_tanh(double x) { return x * logistic(2 * std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x))); }
double mish(double x) { return x * std::tanh(std::log1p(std::exp(x))); }
double silu(double x) { return x * logistic(x); }
double gelu(double x) { return x * normal_below(x); }
double hardswish(double x) { return x * std::clamp(x + 3, 0.0, 6.0) / 6; }
double slope(double (*function)(double), double x) { return (function(x + 1e-6) - function(x - 1e-6)) / 2e-6; }
double truth(bool value) { return value ? 1 : 0; }

const std::pair<const char*, double (*)(Values)> kReferences[] = {
    {"identity", [](Values v) { return v[0]; }},
    {"add", [](Values v) { return v[0] + (v[2] * v[1]); }},
    {"sub", [](Values v) { return v[0] - (v[2] * v[1]); }},
    {"rsub", [](Values v) { return v[1] - (v[2] * v[0]); }},
    {"mul", [](Values v) { return v[0] * v[1]; }},
    {"div", [](Values v) { return v[0] / v[1]; }},
    {"neg", [](Values v) { return -v[0]; }},
    {"abs", [](Values v) { return std::abs(v[0]); }},
    {"sign", [](Values v) { return truth(v[0] > 0) - truth(v[0] < 0); }},
    {"reciprocal", [](Values v) { return 1 / v[0]; }},
    {"addcmul", [](Values v) { return v[0] + (v[3] * v[1] * v[2]); }},
    {"addcdiv", [](Values v) { return v[0] + (v[3] * v[1] / v[2]); }},
    {"lerp", [](Values v) { return v[0] + (v[2] * (v[1] - v[0])); }},
    {"square", [](Values v) { return v[0] * v[0]; }},
    {"cube", [](Values v) { return std::pow(v[0], 3); }},
    {"reciprocal_square", [](Values v) { return std::pow(v[0], -2); }},
    {"sqrt", [](Values v) { return std::sqrt(v[0]); }},
    {"rsqrt", [](Values v) { return 1 / std::sqrt(v[0]); }},
    {"exp", [](Values v) { return std::exp(v[0]); }},
    {"expm1", [](Values v) { return std::expm1(v[0]); }},
    {"sin", [](Values v) { return std::sin(v[0]); }},
    {"cos", [](Values v) { return std::cos(v[0]); }},
    {"log", [](Values v) { return std::log(v[0]); }},
    {"log1p", [](Values v) { return std::log1p(v[0]); }},
    {"erf", [](Values v) { return std::erf(v[0]); }},
    {"eq", [](Values v) { return truth(v[0] == v[1]); }},
    {"ne", [](Values v) { return truth(v[0] != v[1]); }},
    {"lt", [](Values v) { return truth(v[0] < v[1]); }},
    {"le", [](Values v) { return truth(v[0] <= v[1]); }},
    {"gt", [](Values v) { return truth(v[0] > v[1]); }},
    {"ge", [](Values v) { return truth(v[0] >= v[1]); }},
    {"logical_not", [](Values v) { return truth(v[0] == 0); }},
    {"logical_and", [](Values v) { return truth(v[0] != 0 && v[1] != 0); }},
    {"logical_or", [](Values v) { return truth(v[0] != 0 || v[1] != 0); }},
    {"logical_xor", [](Values v) { return truth((v[0] != 0) != (v[1] != 0)); }},
    {"maximum", [](Values v) { return std::max(v[0], v[1]); }},
    {"minimum", [](Values v) { return std::min(v[0], v[1]); }},
    {"clamp", [](Values v) { return std::min(std::max(v[0], v[1]), v[2]); }},
    {"where", [](Values v) { return v[0] != 0 ? v[1] : v[2]; }},
    {"masked_fill", [](Values v) { return v[1] != 0 ? v[2] : v[0]; }},
    {"relu", [](Values v) { return std::max(v[0], 0.0); }},
    {"threshold_backward", [](Values v) { return v[0] * truth(v[1] > v[2]); }},
    {"hardtanh_backward", [](Values v) { return v[0] * truth(v[1] > v[2] && v[1] < v[3]); }},
    {"leaky_relu", [](Values v) { return v[0] * (v[0] > 0 ? 1 : v[1]); }},
    {"leaky_relu_backward", [](Values v) { return v[0] * (v[1] > 0 ? 1 : v[2]); }},
    {"sigmoid", [](Values v) { return logistic(v[0]); }},
    {"sigmoid_backward", [](Values v) { return v[0] * v[1] * (1 - v[1]); }},
    {"tanh", [](Values v) { return std::tanh(v[0]); }},
    {"tanh_backward", [](Values v) { return v[0] * (1 - (v[1] * v[1])); }},
    {"silu", [](Values v) { return silu(v[0]); }},
    {"silu_backward", [](Values v) { return v[0] * slope(silu, v[1]); }},
    {"gelu", [](Values v) { return gelu(v[0]); }},
    {"gelu_backward", [](Values v) { return v[0] * slope(gelu, v[1]); }},
    {"gelu_tanh", [](Values v) { return gelu_tanh(v[0]); }},
    {"gelu_tanh_backward", [](Values v) { return v[0] * slope(gelu_tanh, v[1]); }},
    {"hardsigmoid", [](Values v) { return std::clamp(v[0] + 3, 0.0, 6.0) / 6; }},
    {"hardsigmoid_backward", [](Values v) { return v[0] * truth(std::abs(v[1]) < 3) / 6; }},
    {"hardswish", [](Values v) { return hardswish(v[0]); }},
    {"hardswish_backward", [](Values v) { return v[0] * slope(hardswish, v[1] + (v[1] > 0 ? 2e-6 : -2e-6)); }},
    {"elu", [](Values v) { return v[2] * (v[0] > 0 ? v[0] : v[1] * std::expm1(v[0] * v[3])); }},
    {"mish", [](Values v) { return mish(v[0]); }},
    {"mish_backward", [](Values v) { return v[0] * slope(mish, v[1]); }},
};

Operand contiguous(Buffer& buffer) { return {.data = buffer.data(), .dtype = buffer.dtype(), .strides = {1}}; }

void expect_rounded(double actual, double exact, DType dtype, const char* what) {
  const double expected = decode(encode(exact, dtype), dtype);
  if (std::isnan(expected)) {
    EXPECT_TRUE(std::isnan(actual)) << what;
  } else if (actual != expected) {
    EXPECT_NEAR(actual, exact, (std::abs(exact) * (epsilon(dtype) + 2e-6)) + 1e-5) << what;
  }
}

TEST(Elementwise, EveryFunctionMatchesItsFormula) {
  std::mt19937 engine(0);
  constexpr int64_t kSize = 213;
  for (const auto& [name, reference] : kReferences) {
    const ElementwiseFunction* function = find_elementwise(name);
    ASSERT_NE(function, nullptr) << name;
    for (const DType dtype : kComputeTypes) {
      std::vector<Buffer> buffers;
      ElementwiseLoop loop{.shape = {1, {kSize}}, .operands = {}, .inputs = function->arity};
      buffers.reserve(function->arity + 1);
      for (int index = 0; index <= function->arity; ++index) {
        Buffer& buffer = buffers.emplace_back(Buffer::random(dtype, kSize, engine, -4, 4));
        for (const int at : {index, 9}) buffer.set(at, 0);
        loop.operands.push_back(contiguous(buffer));
      }
      const Step step{function, {0, 1, 2, 3, 4, 5}, static_cast<int8_t>(function->arity)};
      const Step in_tiles[] = {step, {find_elementwise("identity"), {0}}};
      elementwise(in_tiles, {&loop, 1});
      const std::vector<double> from_tiles = buffers.back().values();
      elementwise({&step, 1}, {&loop, 1});
      for (int64_t at = 0; at < kSize; ++at) {
        double values[kMaxArity] = {};
        for (int index = 0; index < function->arity; ++index) values[index] = buffers[index][at];
        expect_rounded(buffers.back()[at], reference(values), dtype, name);
        ASSERT_TRUE(buffers.back()[at] == from_tiles[at] || std::isnan(from_tiles[at])) << name;
      }
    }
  }
}

LoopShape random_shape(std::mt19937& engine) {
  constexpr int64_t kSizes[] = {1, 2, 3, 7, 16, 47, 65};
  LoopShape shape{.dims = 1 + static_cast<int>(engine() % 3)};
  for (int dim = 0; dim < shape.dims; ++dim) shape.sizes[dim] = kSizes[engine() % (dim < 2 ? 7 : 4)];
  if (engine() % 16 == 0) shape.sizes[0] = engine() % 2 == 0 ? 0 : 1031;
  return shape;
}

// A buffer whose dimensions lie in a random order, with gaps, and repeat if it may be broadcast.
struct Strided {
  Strided(const LoopShape& shape, DType dtype, bool may_repeat, std::mt19937& engine) : shape(shape), buffer(dtype, 0) {
    std::vector<int> order(shape.dims);
    std::iota(order.begin(), order.end(), 0);
    if (engine() % 2 == 0) std::shuffle(order.begin(), order.end(), engine);
    int64_t step = engine() % 5 == 0 ? 2 : 1;
    int64_t last = 0;
    for (const int dim : order) {
      if (may_repeat && engine() % 4 == 0) continue;
      strides[dim] = step;
      last += step * std::max<int64_t>(shape.sizes[dim] - 1, 0);
      step *= shape.sizes[dim] + (engine() % 4 == 0 ? 1 : 0);
    }
    buffer = Buffer::random(dtype, last + 1, engine);
  }

  double at(int64_t position) const {
    int64_t offset = 0;
    for (int dim = 0; dim < shape.dims; position /= shape.sizes[dim++])
      offset += position % shape.sizes[dim] * strides[dim];
    return buffer[offset];
  }

  Operand operand() { return {.data = buffer.data(), .dtype = buffer.dtype(), .strides = strides}; }

  LoopShape shape;
  LoopStrides strides{};
  Buffer buffer;
};

TEST(Elementwise, RunsAProgramOverAnyStrides) {
  std::mt19937 engine(1);
  for (int trial = 0; trial < 150; ++trial) {
    const LoopShape shape = random_shape(engine);
    Strided a(shape, kComputeTypes[engine() % 3], true, engine);
    Strided b(shape, kComputeTypes[engine() % 3], true, engine);
    Strided product(shape, DType::Float32, false, engine);
    Strided result(shape, kComputeTypes[engine() % 3], false, engine);
    const ElementwiseLoop loop{shape, {a.operand(), b.operand(), {.real = 3}, product.operand(), result.operand()}, 3};
    const Step steps[] = {{find_elementwise("mul"), {0, 1}, 3, DType::BFloat16},
                          {find_elementwise("add"), {5, 0, 2}, 4}};
    elementwise(steps, {&loop, 1});
    for (int64_t at = 0; at < shape.elements(); ++at) {
      const double rounded = decode(encode(static_cast<float>(a.at(at) * b.at(at)), DType::BFloat16), DType::BFloat16);
      ASSERT_EQ(product.at(at), rounded);
      expect_rounded(result.at(at), rounded + (3 * a.at(at)), result.buffer.dtype(), "add");
    }
  }
}

TEST(Elementwise, RunsOneStepOverAnyStridesAndInPlace) {
  std::mt19937 engine(3);
  for (int trial = 0; trial < 300; ++trial) {
    LoopShape shape = random_shape(engine);
    if (trial < 150) shape = {2, {trial + 1, trial % 50 == 0 ? 700 : 35}};
    Strided a(shape, kComputeTypes[engine() % 3], false, engine);
    Strided b(shape, kComputeTypes[engine() % 3], true, engine);
    const Strided before = a;
    const ElementwiseLoop loop{shape, {a.operand(), b.operand(), {.real = 2}, a.operand()}, 3};
    const Step step{find_elementwise("add"), {0, 1, 2}, 3};
    elementwise({&step, 1}, {&loop, 1});
    for (int64_t at = 0; at < shape.elements(); ++at)
      expect_rounded(a.at(at), before.at(at) + (2 * b.at(at)), a.buffer.dtype(), "add");
  }
}

TEST(Elementwise, IntegersWrapAndKeepAllBits) {
  std::vector<int64_t> wide(37);
  std::iota(wide.begin(), wide.end(), INT64_MAX - 37);
  std::vector<int8_t> narrow(37, -3);
  std::vector<int64_t> sums(37);
  const ElementwiseLoop loop{{1, {37}},
                             {{.data = wide.data(), .dtype = DType::Int64, .strides = {1}},
                              {.data = narrow.data(), .dtype = DType::Int8, .strides = {1}},
                              {.integer = -5},
                              {.data = sums.data(), .dtype = DType::Int64, .strides = {1}}},
                             3,
                             true};
  const Step step{find_elementwise("add"), {0, 1, 2}, 3};
  elementwise({&step, 1}, {&loop, 1});
  for (size_t at = 0; at < sums.size(); ++at)
    EXPECT_EQ(static_cast<uint64_t>(sums[at]), static_cast<uint64_t>(wide[at]) + 15);
}

TEST(Copy, MovesAndCastsOverAnyStrides) {
  std::mt19937 engine(2);
  for (int trial = 0; trial < 300; ++trial) {
    const LoopShape shape = random_shape(engine);
    Strided source(shape, kComputeTypes[engine() % 3], true, engine);
    Strided target(shape, trial % 2 == 0 ? source.buffer.dtype() : kComputeTypes[engine() % 3], false, engine);
    const DType type = target.buffer.dtype();
    const CopyParams params{shape,          target.buffer.data(), source.buffer.data(),
                            target.strides, source.strides,       size_of(type),
                            type,           source.buffer.dtype()};
    copy({&params, 1});
    for (int64_t at = 0; at < shape.elements(); ++at)
      ASSERT_EQ(target.at(at), decode(encode(source.at(at), type), type));
  }
}

TEST(Copy, ConvertsEveryHalfValueAndItsMidpoints) {
  for (const DType half : {DType::Float16, DType::BFloat16}) {
    std::vector<uint16_t> bits(65536);
    std::iota(bits.begin(), bits.end(), 0);
    std::vector<float> reals(bits.size());
    const CopyParams widen{{1, {65536}}, reals.data(), bits.data(), {1}, {1}, 4, DType::Float32, half};
    copy({&widen, 1});
    for (const uint16_t each : bits) {
      ASSERT_TRUE(reals[each] == decode(each, half) || (std::isnan(reals[each]) && std::isnan(decode(each, half))));
      if (each < 65535) reals[each] = static_cast<float>((decode(each, half) + decode(each + 1, half)) / 2);
    }
    const CopyParams narrow{{1, {65536}}, bits.data(), reals.data(), {1}, {1}, 2, half, DType::Float32};
    copy({&narrow, 1});
    for (size_t at = 0; at < bits.size(); ++at) {
      ASSERT_TRUE(std::isnan(reals[at]) ? std::isnan(decode(bits[at], half)) : bits[at] == encode(reals[at], half))
          << at;
    }
  }
}

}  // namespace
}  // namespace npu::kernels::testing
