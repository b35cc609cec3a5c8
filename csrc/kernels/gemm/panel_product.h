#pragma once

// The inner loops of large products. The operands' layouts are fixed, so that the loop over depth is little else than
// loads and multiply-adds: a core that another hardware thread shares has no room for more.

#include <algorithm>

#include "kernels/gemm/tile.h"

namespace npu::kernels {

class EpilogueStages;

// c[rows, columns] = (accumulate ? c : 0) + a[rows, depth] b[depth, columns] + bias[columns], summed as a Tile is.
// The words of a's rows are contiguous, and b is as pack_panels leaves it. Strides count words.
struct PanelProduct {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  const float* a;
  int64_t a_stride;
  const float* b;
  int64_t b_panel_stride;
  float* c;
  int64_t c_stride;
  int64_t c_panel_stride = kTileColumns;
  bool accumulate = false;
  bool a_is_cold = false;  // and its rows adjoin, so that each strip of them is fetched as one run
  bool c_is_cold = false;
  const float* bias = nullptr;
  Lookahead* lookahead = nullptr;
  const EpilogueStages* stages = nullptr;  // if c is a part of their result, in whole vectors
  int64_t first_channel = 0;
};

void multiply_panels(const PanelProduct& product, Word word = Word::Float);

// How often such a product steps its lookahead.
constexpr int64_t lookahead_steps(int64_t rows, int64_t columns, int64_t depth) {
  return ceil_div(rows, kTileRows) * ceil_div(columns, kTileColumns) * std::max<int64_t>(depth / kLookaheadDepth, 1);
}

}  // namespace npu::kernels
