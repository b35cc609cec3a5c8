#pragma once

// A matrix product with any options, and its check against a plain reference.

#include <gtest/gtest.h>

#include <sstream>

#include "buffer.h"
#include "kernels/gemm.h"

namespace npu::kernels::testing::products {

enum class Layout : uint8_t { Rows, Columns, Scattered, SameRows, SameColumns };

struct Case {
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  int64_t batch = 1;
  DType input = DType::Float32;
  DType output = DType::Float32;
  Layout a = Layout::Rows;
  Layout b = Layout::Rows;
  Layout out = Layout::Rows;
  Layout addend = Layout::SameRows;
  float alpha = 1;
  float beta = 1;
  GemmActivation activation = GemmActivation::None;
  bool in_place = false;
  bool shared_b = false;
};

// The gaps between elements hold NaN, so that reading or writing one shows.
struct Operand {
  Matrix view;
  Buffer buffer{DType::Float32, 0};
  std::vector<double> values;

  Operand(DType dtype, int64_t batch, int64_t rows, int64_t columns, Layout layout, std::mt19937& engine) {
    const auto gap = static_cast<int64_t>(engine() % 3);
    const int64_t strides[][2] = {{columns + gap, 1}, {1, rows + gap}, {2, (2 * rows) + gap}, {0, 1}, {1, 0}};
    const auto [row_stride, column_stride] = strides[static_cast<int>(layout)];
    const int64_t span = rows * columns == 0 ? 0 : ((rows - 1) * row_stride) + ((columns - 1) * column_stride) + 1;
    buffer = Buffer(dtype, batch * span);
    view = {buffer.data(), dtype, row_stride, column_stride, span};
    for (int64_t index = 0; index < batch * rows * columns; ++index) {
      const double value = (static_cast<double>(engine()) * 0x1p-31) - 1;
      buffer.set(offset(index / (rows * columns), index / columns % rows, index % columns), value);
    }
    values = buffer.values();
  }

  int64_t offset(int64_t batch, int64_t row, int64_t column) const {
    return (batch * view.batch_stride) + (row * view.row_stride) + (column * view.column_stride);
  }
  double at(int64_t batch, int64_t row, int64_t column) const { return values[offset(batch, row, column)]; }
};

inline double activate(double x, GemmActivation activation) {
  const double results[] = {x,
                            std::max(x, 0.0),
                            x * (1 + std::erf(x / std::sqrt(2.0))) / 2,
                            x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + (0.044715 * x * x * x)))) / 2,
                            x / (1 + std::exp(-x)),
                            1 / (1 + std::exp(-x)),
                            std::tanh(x)};
  return results[static_cast<int>(activation)];
}

inline void check(const Case& c, std::mt19937& engine) {
  std::ostringstream name;
  name << c.batch << " of " << c.m << "x" << c.n << "x" << c.k << ", dtype " << static_cast<int>(c.input)
       << ", layouts " << static_cast<int>(c.a) << static_cast<int>(c.b) << static_cast<int>(c.out)
       << static_cast<int>(c.addend);
  SCOPED_TRACE(name.str());
  const Operand a(c.input, c.batch, c.m, c.k, c.a, engine);
  Operand b(c.input, c.batch, c.k, c.n, c.b, engine);
  if (c.shared_b) b.view.batch_stride = 0;
  Operand out(c.output, c.batch, c.m, c.n, c.out, engine);
  const Operand separate(c.input, c.batch, c.m, c.n, c.addend, engine);
  const Operand& addend = c.in_place ? out : separate;
  const OutputMatrix target{out.buffer.data(), c.output, out.view.row_stride, out.view.column_stride,
                            out.view.batch_stride};
  const GemmParams params{c.m, c.n, c.k, c.batch, a.view, b.view, target, addend.view, c.alpha, c.beta, c.activation};
  if (engine() % 4 == 0) {
    gemm_serial(params);
  } else {
    gemm(params);
  }

  std::vector<double> got = out.buffer.values();
  for (int64_t index = 0; index < c.batch * c.m * c.n; ++index) {
    const int64_t batch = index / (c.m * c.n);
    const int64_t row = index / c.n % c.m;
    const int64_t column = index % c.n;
    double sum = 0;
    for (int64_t k = 0; k < c.k; ++k) sum += a.at(batch, row, k) * b.at(batch, k, column);
    const double want = activate((c.alpha * sum) + (c.beta * addend.at(batch, row, column)), c.activation);
    // Each of the k additions rounds a partial sum.
    const double summing = epsilon(DType::Float32) * static_cast<double>(c.k + 8) * (1 + std::abs(sum));
    const double tolerance = (epsilon(c.output) * std::abs(want) * 0.51) + summing;
    double& value = got[out.offset(batch, row, column)];
    if (!(std::abs(value - want) <= tolerance)) FAIL() << "got " << value << " for " << want << " at " << index;
    value = NAN;
  }
  for (const double gap : got) ASSERT_TRUE(std::isnan(gap));
}

inline Case random_options(int64_t m, int64_t n, int64_t k, std::mt19937& engine) {
  Case c{m, n, k};
  c.input = kComputeTypes[engine() % 3];
  c.output = engine() % 3 == 0 ? DType::Float32 : c.input;
  c.a = static_cast<Layout>(engine() % 7 % 5);
  c.b = static_cast<Layout>(engine() % 7 % 5);
  c.out = static_cast<Layout>(engine() % 4 % 3);
  c.addend = static_cast<Layout>(engine() % 5);
  c.alpha = engine() % 2 == 0 ? 1.0F : -0.75F;
  c.beta = static_cast<float>(engine() % 3) / 2;
  c.activation = engine() % 2 == 0 ? GemmActivation::None : static_cast<GemmActivation>(engine() % 7);
  c.in_place = engine() % 4 == 0;
  c.shared_b = engine() % 4 == 0;
  return c;
}

}  // namespace npu::kernels::testing::products
