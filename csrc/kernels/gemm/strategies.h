#pragma once

// The ways to compute one product on one thread. Each reads the first batch of its parameters, and needs m, n, k > 0.
// The order in which each sums depends on k alone, so results do not depend on how rows and columns are split.

#include <utility>

#include "kernels/epilogue.h"
#include "kernels/gemm/tile.h"
#include "kernels/staging.h"

namespace npu::kernels {

// Any shape and strides: packs blocks of b that fit the L2 cache, and runs all rows of a past each.
void multiply_blocked(const GemmParams& params);

// A product with, unless they are null, `panels` that are all of b, from pack_panels.
struct BlockedPiece {
  GemmParams params{};
  const float* panels = nullptr;
  bool is_of_tall = false;  // then a is the operand that is read once, from further away
};

// The same, fetching meanwhile the start of the b of `next`, which has the same depth, or no columns.
void multiply_piece(const BlockedPiece& piece, const BlockedPiece& next = {});

// The same from panels alone, on all the threads at hand.
void multiply_packed(const GemmParams& params, const float* panels);

// Few rows, and b with contiguous rows: reads b once, where it lies.
void multiply_streamed(const GemmParams& params);

// Few rows, and b with contiguous columns, like the weight of a linear layer: dot products, again with b read once.
void multiply_dots(const GemmParams& params);

// The whole batch, where a row of the result is one vector and k is at most kTinyDepth: nothing is packed or planned.
// a and b have the same dtype.
void multiply_tiny(const GemmParams& params);
constexpr int64_t kTinyDepth = 8;

// The whole batch on AMX, on so many threads. False if the vectors must do it.
bool multiply_on_tiles(GemmParams params, PackedWeight* packed, int64_t threads);

// Whether a batch of matrices is also one tall matrix.
template <class Pointer>
bool rows_follow(const StridedMatrix<Pointer>& matrix, int64_t rows) {
  return matrix.batch_stride == rows * matrix.row_stride;
}

// Products that share b and whose rows follow one another are one product.
inline void fold_batch(GemmParams& params) {
  if (params.batch == 1 || params.b.batch_stride != 0) return;
  if (params.m == 1) {
    params.a.row_stride = params.a.batch_stride;
    params.out.row_stride = params.out.batch_stride;
    params.addend.row_stride = params.addend.batch_stride;
  }
  const int64_t rows = params.m;
  if (!rows_follow(params.a, rows) || !rows_follow(params.out, rows) || !rows_follow(params.addend, rows)) return;
  params.m *= std::exchange(params.batch, 1);
}

// Whether parts of the result are as an epilogue takes them.
inline bool has_rows_of(const Epilogue& epilogue, const GemmParams& params) {
  return params.out.column_stride == 1 && params.out.row_stride == epilogue.row_length() &&
         params.n == epilogue.row_length();
}

// The same product, computed as out^T = b^T a^T.
inline GemmParams transposed(GemmParams params) {
  std::swap(params.m, params.n);
  const Matrix a = params.a;
  params.a = params.b.transposed();
  params.b = a.transposed();
  params.out = params.out.transposed();
  params.addend = params.addend.transposed();
  return params;
}

// A row length in whole cache lines, and an odd number of them so that rows spread over the cache's sets.
constexpr int64_t spread_stride(int64_t words) { return round_up(words, 16) | 16; }

// On the stack when small, since the pool's lock would cost as much as a tiny product.
using Workspace = LocalScratch<float, 32768>;

// Whether tiles can read this left operand where it lies.
inline bool holds_words(const Matrix& a, int64_t depth, Word word) {
  if (a.column_stride != 1) return false;
  return word == Word::Float ? a.dtype == DType::Float32 : depth % 2 == 0 && a.row_stride % 2 == 0;
}

}  // namespace npu::kernels
