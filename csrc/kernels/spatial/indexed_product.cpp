#include "kernels/spatial/indexed_product.h"

#include <array>
#include <utility>

#include "kernels/registers.h"

namespace npu::kernels::spatial {
namespace {

template <int kRows, int kVectors, bool kLanewise>
NPU_INLINE void multiply_tile(const IndexedProduct& product, const Offsets* rows) {
  const float* a[kRows];
  Vec sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    a[row] = opaque(product.a + rows[row].a);
#pragma GCC unroll 4
    for (int column = 0; column < kVectors; ++column) {
      sums[row][column] = product.accumulate ? load(product.c + rows[row].other + (column * kLanes)) : Vec{};
    }
  }
  const Offsets* next = product.steps.data();
  const Offsets* const end = next + product.steps.size();
  while (next != end) {
    const Offsets* pause = end;
    if (!kLanewise && product.lookahead != nullptr) {
      product.lookahead->step();
      pause = next + std::min<int64_t>(kLookaheadDepth, end - next);
    }
    do {
      const Offsets step = *next;
      Vec b[kVectors];
#pragma GCC unroll 4
      for (int column = 0; column < kVectors; ++column) b[column] = load(product.b + step.other + (column * kLanes));
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        const Vec value = kLanewise ? load(a[row] + step.a) : splat(a[row][step.a]);
#pragma GCC unroll 4
        for (int column = 0; column < kVectors; ++column) sums[row][column] += value * b[column];
      }
    } while (++next != pause);
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    float* c = product.c + rows[row].other;
#pragma GCC unroll 4
    for (int column = 0; column < kVectors; ++column) store(c + (column * kLanes), sums[row][column]);
  }
}

template <int kRows, int kVectors, bool kLanewise>
void multiply_tiles(const IndexedProduct& shared, const Offsets* rows, int64_t tiles) {
  const IndexedProduct product = shared;  // which the stores cannot alias
  for (int64_t tile = 0; tile < tiles; ++tile) {
    multiply_tile<kRows, kVectors, kLanewise>(product, rows + (tile * kRows));
  }
}

template <bool kLanewise, int... kIndex>
constexpr auto tile_kernels(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{&multiply_tiles<(kIndex % kTileRows) + 1, (kIndex / kTileRows) + 1, kLanewise>...};
}

// Shares the rows evenly among the tiles, since a tile of one or two rows waits on its loads.
template <bool kLanewise>
void multiply_rows(const IndexedProduct& product) {
  static constexpr auto kKernels =
      tile_kernels<kLanewise>(std::make_integer_sequence<int, kTileRows * kPanelVectors>{});
  const auto rows = static_cast<int64_t>(product.rows.size());
  if (rows == 0) return;
  const int64_t tiles = ceil_div(rows, kTileRows);
  const int64_t height = rows / tiles;
  const int64_t taller = rows % tiles;
  const int64_t kernel = ((product.vectors - 1) * kTileRows) + height - 1;
  if (taller > 0) kKernels[kernel + 1](product, product.rows.data(), taller);
  kKernels[kernel](product, product.rows.data() + (taller * (height + 1)), tiles - taller);
}

}  // namespace

void multiply(const IndexedProduct& product) { multiply_rows<false>(product); }

void multiply_lanewise(const IndexedProduct& product) { multiply_rows<true>(product); }

OffsetTable linear_offsets(int64_t count, int64_t a_stride, int64_t other_stride) {
  OffsetTable table(count);
  for (int64_t index = 0; index < count; ++index) table[index] = {index * a_stride, index * other_stride};
  return table;
}

}  // namespace npu::kernels::spatial
