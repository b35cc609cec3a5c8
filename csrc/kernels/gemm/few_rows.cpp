// Products whose time goes into reading b.

#include <algorithm>
#include <array>

#include "kernels/gemm/panel_product.h"
#include "kernels/gemm/strategies.h"
#include "kernels/gemm/transpose.h"

namespace npu::kernels {
namespace {

constexpr int kDotRows = kVectorRegisters == 32 ? 6 : 3;
constexpr int kDotColumns = 4;
constexpr int64_t kPrefetchBytes = 2048;

struct Dots {
  const float* a;  // packed
  int64_t a_stride;
  const void* b;
  int64_t b_stride;  // between columns
  int64_t columns;   // 1 to kDotColumns
  int64_t depth;     // in elements
  float* sums;
  int64_t sums_stride;
  int64_t sums_spacing;  // between columns
};

template <Word kWord, class B, int Rows>
void multiply_dot_tile(const Dots& dots) {
  constexpr int64_t kPerWord = kWord == Word::Float ? 1 : 2;
  Vec sums[Rows][kDotColumns] = {};
  const B* b[kDotColumns];
#pragma GCC unroll 4
  for (int64_t column = 0; column < kDotColumns; ++column) {
    b[column] = static_cast<const B*>(dots.b) + (std::min(column, dots.columns - 1) * dots.b_stride);
  }
  // A vector of each row of a from the word on, by what `right_of` makes of each column.
  const auto step = [&](int64_t word, const auto& right_of) __attribute__((always_inline)) {
    Vec left[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) left[row] = load(dots.a + (row * dots.a_stride) + word);
#pragma GCC unroll 4
    for (int column = 0; column < kDotColumns; ++column) {
      const Vec right = right_of(b[column]);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) sums[row][column] = multiply_add<kWord>(left[row], right, sums[row][column]);
    }
  };
  const auto plain_step = [&](int64_t index, int64_t count) __attribute__((always_inline)) {
    step(index / kPerWord, [&](const B* column) __attribute__((always_inline)) {
      if constexpr (kWord == Word::Float) {
        return load(column + index, count);
      } else {
        return load_pairs(column + index, count);
      }
    });
  };
  constexpr int64_t kStep = kLanes * kPerWord;
  constexpr int64_t kRun = sizeof(Vec) / sizeof(B);
  int64_t index = 0;
  for (; index + kRun <= dots.depth; index += kRun) {
#pragma GCC unroll 4
    for (const B* column : b) __builtin_prefetch(column + index + (kPrefetchBytes / sizeof(B)), 0, 2);
    if constexpr (std::is_same_v<B, BFloat16> && kWord == Word::Float) {
      step(index, [&](const B* column) { return (Vec)((BitsVec)load_pairs(column + index, kRun) << 16); });
      step(index + kLanes,
           [&](const B* column) { return (Vec)((BitsVec)load_pairs(column + index, kRun) & 0xffff0000U); });
    } else {
      plain_step(index, kStep);
      if constexpr (kRun > kStep) plain_step(index + kStep, kStep);
    }
  }
  for (; index < dots.depth; index += kStep) plain_step(index, std::min(kStep, dots.depth - index));
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    const Vec totals = sum_each(sums[row][0], sums[row][1], sums[row][2], sums[row][3]);
#pragma GCC unroll 4
    for (int column = 0; column < kDotColumns; ++column) {
      dots.sums[(row * dots.sums_stride) + (column * dots.sums_spacing)] = totals[column];
    }
  }
}

template <Word kWord, class B>
constexpr auto kDotKernels = []<int... Index>(std::integer_sequence<int, Index...>) {
  return std::array{&multiply_dot_tile<kWord, B, Index + 1>...};
}(std::make_integer_sequence<int, kDotRows>{});

const auto& dot_kernels(Word word, DType dtype) {
  if constexpr (kMayMultiplyPairs) {
    if (word == Word::BFloat16Pair) return kDotKernels<Word::BFloat16Pair, BFloat16>;
  }
  return *dispatch_compute_type(dtype, []<class B>(B) { return &kDotKernels<Word::Float, B>; });
}

// A vector of bfloat16 pairs is widened most quickly to its even values and its odd ones, so the rows of a follow suit.
void separate_pairs(float* rows, int64_t count, int64_t depth, int64_t stride) {
  for (; count > 0; --count, rows += stride) {
    for (float* run = rows; run + (2 * kLanes) <= rows + depth; run += 2 * kLanes) {
      const Vec low = load(run), high = load(run + kLanes);
      store(run, even_lanes(low, high));
      store(run + kLanes, odd_lanes(low, high));
    }
  }
}

}  // namespace

void multiply_dots(const GemmParams& params) {
  const Word word = word_for(params.a.dtype, params.b.dtype);
  const int64_t left_stride = spread_stride(words_in(params.k, word));
  const int64_t span = even_piece(params.n, 32768 / params.m, kLanes);
  Workspace workspace(params.m * (left_stride + span));
  float* left = workspace.data();
  float* sums = left + (params.m * left_stride);
  pack_left(params.a, params.m, params.k, word, left, left_stride);
  if (word == Word::Float && params.b.dtype == DType::BFloat16) separate_pairs(left, params.m, params.k, left_stride);
  const auto& kernels = dot_kernels(word, params.b.dtype);
  const int64_t height = even_piece(params.m, kDotRows, 1);
  for (int64_t start = 0; start < params.n; start += span) {
    const int64_t columns = std::min(span, params.n - start);
    // The epilogue reads whole vectors, and stray subnormals there would be slow.
    for (int64_t row = 0; row < params.m; ++row) store(sums + (row * span) + round_up(columns, kLanes) - kLanes, Vec{});
    // A tile's columns lie far apart, so that b is read as a few long runs, which doubles the bandwidth.
    const int64_t spacing = ceil_div(columns, kDotColumns);
    for (int64_t column = 0; column < spacing; ++column) {
      const void* b = params.b.from(0, start + column).data;
      int64_t count = kDotColumns;
      while (column + ((count - 1) * spacing) >= columns) --count;
      for (int64_t row = 0; row < params.m; row += height) {
        kernels[std::min(height, params.m - row) - 1]({left + (row * left_stride), left_stride, b,
                                                       spacing * params.b.column_stride, count, params.k,
                                                       sums + (row * span) + column, span, spacing});
      }
    }
    finish_sums(params, 0, start, params.m, columns, sums, span);
  }
}

void multiply_streamed(const GemmParams& params) {
  // Pairs must be packed, which pays from a few rows on.
  const Word word = params.m > 4 ? word_for(params.a.dtype, params.b.dtype) : Word::Float;
  const int64_t per_word = word == Word::Float ? 1 : 2;
  // b is read a few rows at a time, each from end to end. More rows of a need longer steps to pay for the sums'
  // traffic. The step decides the rounding, so it does not depend on this task's share of the columns.
  const bool one_tile = params.m <= kTileRows;
  const int64_t step_words =
      one_tile && params.b.row_stride > kTileColumns ? 8 : std::min<int64_t>(64, 32 * ceil_div(params.m, 12));
  const int64_t span = even_piece(params.n, round_up(32768 / params.m, kTileColumns), kTileColumns);
  const int64_t sums_stride = spread_stride(span);
  const bool left_in_place = holds_words(params.a, params.k, word);
  const int64_t left_stride = left_in_place ? params.a.row_stride / per_word : spread_stride(words_in(params.k, word));
  Workspace workspace((step_words * kTileColumns) + (params.m * (sums_stride + (left_in_place ? 0 : left_stride))));
  float* panel = workspace.data();
  float* sums = panel + (step_words * kTileColumns);
  float* packed_left = sums + (params.m * sums_stride);
  if (!left_in_place) pack_left(params.a, params.m, params.k, word, packed_left, left_stride);
  const float* left = left_in_place ? static_cast<const float*>(params.a.data) : packed_left;

  for (int64_t start = 0; start < params.n; start += span) {
    const int64_t columns = std::min(span, params.n - start);
    for (int64_t first = 0; first < params.k; first += step_words * per_word) {
      const int64_t depth = std::min(step_words * per_word, params.k - first);
      const int64_t words = words_in(depth, word);
      Lookahead next_rows(params.b.from(first + depth, start), std::min(depth, params.k - first - depth), columns,
                          lookahead_steps(params.m, columns, words));
      for (int64_t column = 0, width = 0; column < columns; column += width) {
        // One strip of rows takes all the panels at once, where they need no packing.
        const int64_t whole = (columns - column) / kTileColumns * kTileColumns;
        width = one_tile && word == Word::Float && whole > 0 ? whole : std::min(kTileColumns, columns - column);
        Matrix b = params.b.from(first, start + column);
        if (word != Word::Float || width % kLanes != 0) {
          pack_right(b, depth, width, word, panel, kTileColumns);
          b = {panel, DType::Float32, kTileColumns};
        }
        multiply_panels({.rows = params.m,
                         .columns = round_up(width, kLanes),
                         .depth = words,
                         .a = left + (first / per_word),
                         .a_stride = left_stride,
                         .b = b.data,
                         .b_panel_stride = kTileColumns,
                         .c = sums + column,
                         .c_stride = sums_stride,
                         .b_stride = b.row_stride,
                         .b_dtype = b.dtype,
                         .accumulate = first > 0,
                         .lookahead = &next_rows},
                        word);
      }
    }
    finish_sums(params, 0, start, params.m, columns, sums, sums_stride);
  }
}

}  // namespace npu::kernels
