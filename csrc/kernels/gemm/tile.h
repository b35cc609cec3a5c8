#pragma once

// The pieces of a matrix product, for kernels that arrange their own: packing, the register tile and the epilogue.
//
// Operands are made of 32-bit words, addressed as floats. A word is one float32 or, where the CPU multiplies bfloat16
// pairs, two values that are neighbours along k. The left operand is read one word at a time, with any strides. The
// right operand is read in whole vectors, so its rows are contiguous and padded to a multiple of kLanes.

#include "kernels/gemm.h"
#include "kernels/gemm/lookahead.h"
#include "kernels/registers.h"

namespace npu::kernels {

constexpr int64_t kTileRows = 6;
constexpr int64_t kTileVectors = kVectorRegisters == 32 ? 4 : 2;
constexpr int64_t kTileColumns = kTileVectors * kLanes;

enum class Word : uint8_t { Float, BFloat16Pair };

// The fastest format for a product of these dtypes on this CPU.
Word word_for(DType a, DType b);

constexpr int64_t words_in(int64_t depth, Word word) { return word == Word::Float ? depth : ceil_div(depth, 2); }

constexpr bool kMayMultiplyPairs = kLanes == 16;

// Up to 2 * kLanes of the `available` values as words, then zeros.
NPU_INLINE Vec load_pairs(const BFloat16* source, int64_t available) {
  Vec words{};
  if (available >= 2 * kLanes) {
    std::memcpy(&words, source, sizeof words);
  } else {
#if defined(__AVX512F__)
    words = (Vec)_mm512_maskz_loadu_epi16((1U << available) - 1, source);
#else
    std::memcpy(&words, source, available * sizeof(BFloat16));
#endif
  }
  return words;
}

// Words may be bfloat16 pairs in a tensor's own memory, so they are read as bytes.
NPU_INLINE Vec broadcast_word(const float* source) {
  uint32_t word = 0;
  std::memcpy(&word, source, sizeof word);
  return (Vec)(BitsVec{} + word);
}

template <Word kWord>
NPU_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
  if constexpr (kWord == Word::Float) {
    return add_product(sum, a, b);
  } else {
#if defined(__AVX512F__)
    // Assembly, since the intrinsic would need its target attribute on every template that this is inlined into.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
    return sum;
  }
}

// ---- Packing. Sources have any strides and compute dtype; BFloat16Pair needs a bfloat16 source. ----

// target[row * stride + word] from source[rows, depth]. Rows are padded with zeros to whole vectors.
void pack_left(const Matrix& source, int64_t rows, int64_t depth, Word word, float* target, int64_t stride);

// target[word * stride + column] from source[depth, columns]. Rows are padded with zeros to whole vectors.
void pack_right(const Matrix& source, int64_t depth, int64_t columns, Word word, float* target, int64_t stride);

// pack_right for each kTileColumns columns in turn: the panel that starts at column c is at `target + c * words`, with
// stride kTileColumns. The target holds words * round_up(columns, kTileColumns) floats. With `panel_words`, these are
// some of the words of panels that are so deep.
void pack_panels(const Matrix& source, int64_t depth, int64_t columns, Word word, float* target,
                 int64_t panel_words = 0);

// ---- Multiplying ----

// c[rows, columns] = (accumulate ? c : 0) + a[rows, depth] b[depth, columns], with depth and strides in words.
// Whole vectors of b and c are touched: `columns` is rounded up to a multiple of kLanes.
struct Tile {
  const float* a;
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const void* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int64_t depth;
  bool accumulate;
  Lookahead* lookahead = nullptr;  // stepped once for each kLookaheadDepth words
  const float* bias = nullptr;     // added to each row
  int64_t last_lanes = kLanes;     // of c's last vector, which may be partial if kTilesMaskColumns
};

constexpr bool kTilesMaskColumns = kLanes == 16;

using TileKernel = void (*)(const Tile&);

// For 1 to kTileRows rows and 1 to kTileColumns columns. With Word::Float, b may also be of a half type, which is
// widened on the way; b_stride then counts its elements.
TileKernel tile_kernel(int64_t rows, int64_t columns, Word word, DType b_dtype = DType::Float32);

// The height of the next tile. The last two share their rows evenly, since a tile of one or two rows waits on loads.
constexpr int64_t next_tile_rows(int64_t remaining) {
  if (remaining <= kTileRows) return remaining;
  return remaining < kTileRows + 4 ? (remaining + 1) / 2 : kTileRows;
}

// Covers any number of rows and columns with tiles. Column c + kTileColumns of b starts `panel_stride` words after
// column c: kTileColumns for a plain matrix, and words * kTileColumns after pack_panels.
void multiply_tiles(const Tile& whole, int64_t rows, int64_t columns, int64_t panel_stride, Word word);

// ---- Finishing ----

// Applies alpha, the addend and the activation to sums[rows, columns], and stores them from out[row, column] on.
// Reads whole vectors of `sums`, and the first batch of `params`.
void finish_sums(const GemmParams& params, int64_t row, int64_t column, int64_t rows, int64_t columns,
                 const float* sums, int64_t stride);

}  // namespace npu::kernels
