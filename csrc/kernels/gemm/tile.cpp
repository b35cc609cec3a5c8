#include "kernels/gemm/tile.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>

namespace npu::kernels {
namespace {

template <Word kWord, class B, int Rows, int Vectors>
void multiply_tile(const Tile& tile) {
  Vec sums[Rows][Vectors];
  const float* a[Rows];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    a[row] = tile.a + (row * tile.a_row_stride);
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) sums[row][vector] = Vec{};
  }
  const B* b = static_cast<const B*>(tile.b);
  const int64_t a_step = tile.a_depth_stride;
  const int64_t b_step = tile.b_stride;
  int64_t offset = 0;
  const int64_t run = tile.lookahead != nullptr ? kLookaheadDepth : tile.depth;
  for (int64_t done = 0; done < tile.depth; done += run) {
    if (tile.lookahead != nullptr) tile.lookahead->step();
    for (int64_t remaining = std::min(run, tile.depth - done); remaining > 0;
         --remaining, offset += a_step, b += b_step) {
      Vec right[Vectors];
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) right[vector] = load(b + (vector * kLanes));
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Vec left = broadcast_word(a[row] + offset);
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) {
          sums[row][vector] = multiply_add<kWord>(left, right[vector], sums[row][vector]);
        }
      }
    }
  }
  float* const c = tile.c;
  const int64_t c_step = tile.c_stride;
  const int64_t last_lanes = tile.last_lanes;
  const auto for_each_sum = [&](auto body) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) {
        body(sums[row][vector], row * c_step, vector * kLanes,
             kTilesMaskColumns && vector == Vectors - 1 ? last_lanes : kLanes);
      }
    }
  };
  if (tile.accumulate) {
    for_each_sum([&](Vec& sum, int64_t row, int64_t column, int64_t lanes)
                     __attribute__((always_inline)) { sum += load(c + row + column, lanes); });
  }
  if constexpr (kWord == Word::Float && std::is_same_v<B, float>) {
    if (const float* bias = tile.bias) {
      for_each_sum([&](Vec& sum, int64_t, int64_t column, int64_t lanes)
                       __attribute__((always_inline)) { sum += load(bias + column, lanes); });
    }
  }
  for_each_sum([&](Vec& sum, int64_t row, int64_t column, int64_t lanes)
                   __attribute__((always_inline)) { store(c + row + column, sum, lanes); });
}

template <Word kWord, class B>
constexpr auto kTileKernels = []<int... Index>(std::integer_sequence<int, Index...>) {
  return std::array{&multiply_tile<kWord, B, (Index / kTileVectors) + 1, (Index % kTileVectors) + 1>...};
}(std::make_integer_sequence<int, kTileRows * kTileVectors>{});

#if defined(__AVX512F__)
// The shortest of many runs, which a busy machine does not move.
template <Word kWord>
std::chrono::nanoseconds time_of_tile() {
  constexpr int64_t kDepth = 256;
  alignas(64) const float zeros[kDepth] = {};
  alignas(64) float sums[kTileRows * kTileColumns];
  auto shortest = std::chrono::nanoseconds::max();
  for (int attempt = 0; attempt < 200; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    tile_kernel(kTileRows, kTileColumns, kWord)({zeros, 0, 1, zeros, 0, sums, kTileColumns, kDepth, false});
    shortest = std::min<std::chrono::nanoseconds>(shortest, std::chrono::steady_clock::now() - start);
  }
  return shortest;
}

// A word of pairs is twice the work. Cores take about 1 or about 2 times as long for it, so a limit between the two
// gives the same answer on every run.
bool pairs_are_faster() {
  if (!__builtin_cpu_supports("avx512bf16")) return false;
  auto floats = time_of_tile<Word::Float>();
  auto pairs = time_of_tile<Word::BFloat16Pair>();
  floats = std::min(floats, time_of_tile<Word::Float>());  // again, now that the wide units are awake
  pairs = std::min(pairs, time_of_tile<Word::BFloat16Pair>());
  return 2 * pairs < 3 * floats;
}
#endif

}  // namespace

Word word_for([[maybe_unused]] DType a, [[maybe_unused]] DType b) {
#if defined(__AVX512F__)
  if (a == DType::BFloat16 && b == DType::BFloat16) {
    static const Word word = pairs_are_faster() ? Word::BFloat16Pair : Word::Float;
    return word;
  }
#endif
  return Word::Float;
}

TileKernel tile_kernel(int64_t rows, int64_t columns, Word word, DType b_dtype) {
  const int64_t index = ((rows - 1) * kTileVectors) + ((columns - 1) / kLanes);
  if constexpr (kMayMultiplyPairs) {
    if (word == Word::BFloat16Pair) return kTileKernels<Word::BFloat16Pair, float>[index];
  }
  return dispatch_compute_type(b_dtype, [&]<class B>(B) { return kTileKernels<Word::Float, B>[index]; });
}

void multiply_tiles(const Tile& whole, int64_t rows, int64_t columns, int64_t panel_stride, Word word) {
  Tile tile = whole;
  for (int64_t column = 0; column < columns; column += kTileColumns) {
    const int64_t width = std::min(kTileColumns, columns - column);
    tile.b = static_cast<const float*>(whole.b) + (column / kTileColumns * panel_stride);
    for (int64_t row = 0; row < rows;) {
      const int64_t height = next_tile_rows(rows - row);
      tile.a = whole.a + (row * whole.a_row_stride);
      tile.c = whole.c + (row * whole.c_stride) + column;
      tile_kernel(height, width, word)(tile);
      row += height;
    }
  }
}

}  // namespace npu::kernels
