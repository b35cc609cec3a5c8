#pragma once

// The one inner loop of convolution: a matrix product whose operands are found through tables of offsets, so that no
// patch of an image is ever copied.

#include <span>
#include <vector>

#include "kernels/gemm/panel_product.h"

namespace npu::kernels::spatial {

constexpr int64_t kPanelVectors = kTileVectors;
constexpr int64_t kPanel = kPanelVectors * kLanes;

// An offset into `a`, with one into `c` for a row or into `b` for a step.
struct Offsets {
  int64_t a;
  int64_t other;
};

using OffsetTable = std::vector<Offsets>;

// For each row, and each column of up to kPanelVectors vectors:
//   c[row.other + column] (+)= sum over steps of a[row.a + step.a] * b[step.other + column]
struct IndexedProduct {
  const float* a;
  const float* b;
  float* c;
  std::span<const Offsets> rows;
  std::span<const Offsets> steps;
  int64_t vectors;
  bool accumulate;
  Lookahead* lookahead = nullptr;
};

void multiply(const IndexedProduct& product);

// Takes a vector from `a` where `multiply` takes one value.
void multiply_lanewise(const IndexedProduct& product);

// Entry i is {i * a_stride, i * other_stride}.
OffsetTable linear_offsets(int64_t count, int64_t a_stride, int64_t other_stride);

}  // namespace npu::kernels::spatial
