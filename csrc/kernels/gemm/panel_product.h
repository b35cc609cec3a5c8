#pragma once

// The inner loops of large products. The operands' layouts are fixed, so that the loop over depth is little else than
// loads and multiply-adds: a core that another hardware thread shares has no room for more.

#include "kernels/amx/amx.h"
#include "kernels/gemm/tile.h"

namespace npu::kernels {

class EpilogueStages;

// c[rows, columns] = (accumulate ? c : 0) + a[rows, depth] b[depth, columns] + bias[columns], summed in order of depth.
// The words of a's rows are contiguous, and b is read in whole vectors. Strides count words.
struct PanelProduct {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  const float* a;
  int64_t a_stride;
  const void* b;
  int64_t b_panel_stride;
  float* c;
  int64_t c_stride;
  int64_t c_panel_stride = kTileColumns;
  int64_t b_stride = kTileColumns;  // from row to row of a panel. As pack_panels leaves it, it is fastest
  DType b_dtype =
      DType::Float32;  // with Word::Float, a half type is widened on the way, and strides count its elements
  bool accumulate = false;
  bool a_is_cold = false;  // and its rows adjoin, so that each strip of them is fetched as one run
  bool c_is_cold = false;
  const float* bias = nullptr;
  Lookahead* lookahead = nullptr;
  const EpilogueStages* stages = nullptr;  // if c is a part of their result, in whole vectors
  int64_t first_channel = 0;
};

void multiply_panels(const PanelProduct& product, Word word = Word::Float);

// The fastest format for multiply_plain.
Word plain_word_for(DType a, DType b);

// The same for a b with plain rows. Whole vectors of c are written.
inline void multiply_plain(ProductSize size, PlainRows<const float> a, PlainRows<const float> b, PlainRows<float> c,
                           bool accumulate, Word word) {
  if constexpr (amx::kIsCompiled) {
    if (word == Word::BFloat16Pair && amx::is_used()) return amx::multiply_plain(size, a, b, c, accumulate);
  }
  multiply_panels({.rows = size.rows,
                   .columns = round_up(size.columns, kLanes),
                   .depth = size.depth,
                   .a = a.data,
                   .a_stride = a.stride,
                   .b = b.data,
                   .b_panel_stride = kTileColumns,
                   .c = c.data,
                   .c_stride = c.stride,
                   .b_stride = b.stride,
                   .accumulate = accumulate},
                  word);
}

// The height of the next tile. The last two share their rows evenly, since a tile of one or two rows waits on loads.
constexpr int64_t next_tile_rows(int64_t remaining) {
  if (remaining <= kTileRows) return remaining;
  return remaining < kTileRows + 4 ? (remaining + 1) / 2 : kTileRows;
}

// How often such a product steps its lookahead.
constexpr int64_t lookahead_steps(int64_t rows, int64_t columns, int64_t depth) {
  return ceil_div(rows, kTileRows) * ceil_div(columns, kTileColumns) * ceil_div(depth, kLookaheadDepth);
}

}  // namespace npu::kernels
