#pragma once

// Note [Products on AMX]
// Intel's AMX multiplies tiles of bfloat16 into float32 sums, 16 times as fast as the same core's vectors. Wider types
// are split into bfloat16 pieces that add up to them exactly: two for float16, and three for float32. Float16 takes all
// four products of pieces. Float32 takes six of the nine, and the others are within its last place (Henry, Tang
// and Heinecke, "Leveraging the bfloat16 artificial intelligence datatype for higher-precision computations").
//
// Splitting turns an infinity into NaN, and the tiles take what is below 2^-126 as zero. Where either would show in
// float16 or float32, the product is declined and the vectors compute it. Bfloat16 flushes, as with pairs on vectors.
//
// A sum grows by 32 terms at a time from the start of k, so results do not depend on how the work is cut.

#include "kernels/amx/choice.h"
#include "kernels/gemm/tile.h"

namespace npu::kernels::amx {

// Only the kernels for AVX-512 define the rest.
constexpr bool kIsCompiled = kLanes == 16;

enum class Side : uint8_t { Left, Right };

// An operand's lines are the rows of a, or the columns of b.
int64_t packed_floats(int64_t lines, int64_t depth, DType dtype);
// From source[lines, depth], on the threads at hand.
void pack_operand(const Matrix& source, int64_t lines, int64_t depth, Side side, float* target);

// Those that pack_operand has arranged already, for every batch.
struct PackedOperands {
  const float* left = nullptr;
  const float* right = nullptr;
};

// The product on up to so many threads, for m, n, k > 0 and a and b of one dtype. Returns false if it is declined. The
// result may then hold anything, so it may be the addend only with bfloat16.
[[nodiscard]] bool multiply(const GemmParams& params, int64_t threads, PackedOperands packed = {});

// As kernels::multiply_plain with Word::BFloat16Pair.
void multiply_plain(ProductSize size, PlainRows<const float> a, PlainRows<const float> b, PlainRows<float> c,
                    bool accumulate);

}  // namespace npu::kernels::amx
