#pragma once

// What attention's two passes share.
//
// Note [Transposed scores]
// Scores are computed a block at a time, as [keys, queries]. Each query then has a lane of its own, so the softmax
// needs no sum across lanes, and the probabilities are already laid out as the right operand of value^T scores. The
// results that belong to queries come out transposed too, and are turned back once, when they are stored.

#include "kernels/attention/sequences.h"
#include "kernels/gemm/panel_product.h"
#include "kernels/philox.h"
#include "kernels/simd_math.h"

namespace npu::kernels {

// Queries and keys in a block. One Philox block decides the dropout of one key's row.
constexpr int64_t kBlock = kPhiloxBlock;
// Blocks of queries that share one packing of each block of keys.
constexpr int64_t kSpanBlocks = 4;
constexpr int64_t kSpan = kSpanBlocks * kBlock;

struct ScoreBlock {
  const AttentionSequence& sequence;
  int64_t head;
  int64_t first_query;
  int64_t queries;
  int64_t first_key;
  int64_t keys;
};

// Hands out consecutive parts of one allocation, each aligned to a cache line. With a null base it only measures.
class Carver {
 public:
  explicit Carver(float* base = nullptr) : base_(base) {}

  float* take(int64_t count) {
    float* part = base_ != nullptr ? base_ + used_ : nullptr;
    used_ += round_up(count, 16);
    return part;
  }

  int64_t used() const { return used_; }

 private:
  float* base_;
  int64_t used_ = 0;
};

inline int64_t key_head_of(const AttentionParams& params, int64_t head) {
  return head / (params.heads / params.key_heads);
}

// The length of a packed query or key, with its rope columns.
inline int64_t words_of_key(const AttentionParams& params, Word word) {
  return words_in(params.key_size, word) + words_in(params.rope_size, word);
}

inline bool has_masks(const AttentionParams& params) { return params.mask.is_given() || params.hidden.is_given(); }

// target[queries, keys] = what the two masks add to the scores. Rows are padded to whole vectors.
void load_mask_rows(const AttentionParams& params, const ScoreBlock& block, float* target, int64_t stride);

// e^(x * scale) for x <= 0, with weights below 2^-114 made zero: subnormal numbers are slow to multiply.
class SoftmaxWeight {
 public:
  explicit SoftmaxWeight(float scale = 1) : factor_(splat(scale * 1.44269504F)), lowest_(kLowest / factor_) {}

  NPU_INLINE Vec operator()(Vec x) const {
    // The power of two is made too small by kLift, so that it is zero at the lowest, and the series too large.
    constexpr float kRounder = 0x1.8p23F - kLowest;
    constexpr float kLift = 0x1p12F;
    x = max(lowest_, x);
    const Vec shifted = (x * factor_) + kRounder;
    const Vec r = (x * factor_) - (shifted - kRounder);
    return polynomial(r, kLift, kLift * 0.69314698F, kLift * 0.24022242F, kLift * 0.055507337F, kLift * 0.009671513F,
                      kLift * 0.0013264727F) *
           (Vec)((BitsVec)shifted << 23);
  }

 private:
  static constexpr float kLowest = -115;
  Vec factor_;
  Vec lowest_;
};

NPU_INLINE Vec softmax_weight(Vec x) { return SoftmaxWeight()(x); }

// The scale, if compute_scores leaves it to the softmax, or else 1.
inline float deferred_scale(const AttentionParams& params) {
  const bool is_moderate = params.scale >= 0x1p-16F && params.scale <= 0x1p16F;
  return is_moderate && !params.mask.is_given() && !params.sinks.is_given() ? params.scale : 1;
}

// scores[keys, queries] = (scale * key query^T + mask) / deferred_scale, with rows kBlock apart, and -inf outside the
// sequence's band. `key` is from pack_left and `query` from pack_right, with stride kBlock. `spare` is another block to
// work in. Returns false, with nothing computed, if the whole block is hidden.
bool compute_scores(const AttentionParams& params, const ScoreBlock& block, Word word, const float* key,
                    int64_t key_stride, const float* query, float* scores, float* spare);

// factors[keys, kBlock] = 0 where dropout drops, else 1 / (1 - p).
void draw_dropout(const AttentionParams& params, const ScoreBlock& block, float* factors);

// Rounds a block of floats to bfloat16 pairs, for use as a right operand (pairs of rows) or a left one (of columns).
// Rows stay kBlock apart, and the target may be the source.
void pair_rows(const float* source, int64_t rows, int64_t columns, float* target);
void pair_columns(const float* source, int64_t rows, int64_t columns, float* target);

// target[rows, columns] = factor * sums, rounded to the target's dtype.
inline void store_matrix(const OutputMatrix& target, int64_t rows, int64_t columns, const float* sums, int64_t stride,
                         float factor = 1) {
  finish_sums({.out = target, .alpha = factor}, 0, 0, rows, columns, sums, stride);
}

// So few that they would leave lanes idle.
inline bool has_few_queries(const AttentionParams& params, const AttentionSequence& sequence) {
  return params.dropout == 0 && sequence.queries > 0 && sequence.queries <= kLanes / 2;
}

// The forward pass of those sequences.
void attend_with_few_queries(const AttentionParams& params, const Sequences& sequences, const OutputHeads& out,
                             const SoftmaxStatistics<float*>& statistics);

}  // namespace npu::kernels
