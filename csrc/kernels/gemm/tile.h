#pragma once

// The pieces of a matrix product, for kernels that arrange their own: packing, the tile's shape and the epilogue.
//
// Operands are made of 32-bit words, addressed as floats. A word is one float32 or, where the CPU multiplies bfloat16
// pairs, two values that are neighbours along k. The left operand is read one word at a time, along its rows. The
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

constexpr uint32_t kHighHalf = 0xffff0000U;

// Pairs of values that are bfloat16 already, or are to be cut to it.
NPU_INLINE Vec high_halves(Vec first, Vec second) {
  return (Vec)(((BitsVec)first >> 16) | ((BitsVec)second & kHighHalf));
}

// Only called where words are pairs or on AMX, so the CPU has the instruction.
NPU_INLINE Vec round_to_pairs([[maybe_unused]] Vec low, [[maybe_unused]] Vec high) {
  Vec pairs{};
#if defined(__AVX512F__)
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(low), "v"(high));
#endif
  return pairs;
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

template <class Float>
struct PlainRows {
  Float* data;
  int64_t stride;
};

struct ProductSize {
  int64_t rows, columns, depth;
};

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

// ---- Finishing ----

// Applies alpha, the addend and the activation to sums[rows, columns], and stores them from out[row, column] on.
// Reads whole vectors of `sums`, and the first batch of `params`.
void finish_sums(const GemmParams& params, int64_t row, int64_t column, int64_t rows, int64_t columns,
                 const float* sums, int64_t stride);

}  // namespace npu::kernels
