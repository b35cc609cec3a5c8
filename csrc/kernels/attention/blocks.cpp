#include "kernels/attention/blocks.h"

#include "kernels/simd_bytes.h"

namespace npu::kernels {
namespace {

Matrix part_of(const Heads& mask, const ScoreBlock& block) {
  return mask.of(block.sequence.entry, block.head).from(block.first_query, block.first_key);
}

// For one query of the block.
void hide_scores(const AttentionParams& params, const ScoreBlock& block, int64_t query, float* scores) {
  const Matrix row = params.hidden.of(block.sequence.entry, block.head).from(query / params.hidden_rows, 0);
  const auto* hidden = static_cast<const uint8_t*>(row.data);
  const int64_t width = params.hidden_columns;
  if (width == 1 && row.column_stride == 1) {
    return for_each_vector(block.keys, [&](int64_t key, auto lanes) {
      store(scores + key, load_flags(hidden + block.first_key + key, lanes) ? splat(-kInfinity) : load(scores + key));
    });
  }
  for (int64_t column = block.first_key / width, key = 0; key < block.keys; ++column) {
    const int64_t end = std::min(block.keys, ((column + 1) * width) - block.first_key);
    if (hidden[column * row.column_stride] != 0) std::fill(scores + key, scores + end, -kInfinity);
    key = end;
  }
}

// Fills mask[keys, queries], and tells whether any of it is above -inf. `spare` is another block to work in.
bool load_mask(const AttentionParams& params, const ScoreBlock& block, float* mask, float* spare) {
  const bool hides_rows_alike = params.hidden.matrix.row_stride == 0 ||
                                (block.first_query % params.hidden_rows) + block.queries <= params.hidden_rows;
  if (params.mask.matrix.row_stride == 0 && hides_rows_alike) {
    load_mask_rows(params, {block.sequence, block.head, block.first_query, 1, block.first_key, block.keys}, spare,
                   kBlock);
    for (int64_t key = 0; key < block.keys; ++key) {
      for (int64_t query = 0; query < block.queries; query += kLanes) {
        store(mask + (key * kBlock) + query, splat(spare[key]));
      }
    }
  } else {
    const bool is_plain = !params.hidden.is_given() && params.mask_scale == 1;
    if (!is_plain) load_mask_rows(params, block, spare, kBlock);
    const Matrix source = is_plain ? part_of(params.mask, block) : Matrix{spare, DType::Float32, kBlock};
    pack_right(source.transposed(), block.keys, block.queries, Word::Float, mask, kBlock);
  }
  for (int64_t query = 0; query < block.queries; query += kLanes) {
    Vec visible{};
    for (int64_t key = 0; key < block.keys; ++key) {
      visible = load(mask + (key * kBlock) + query) == -kInfinity ? visible : splat(1);
    }
    if (reduce_sum(first_lanes(visible, block.queries - query, 0)) > 0) return true;
  }
  return false;
}

void hide_outside_band(const ScoreBlock& block, float* scores) {
  const AttentionSequence& sequence = block.sequence;
  const auto near = [](int64_t row) { return static_cast<int32_t>(std::clamp(row, -2 * kBlock, 2 * kBlock)); };
  const IntVec last_of_prefix = IntVec{} + near(sequence.prefix - 1 - block.first_key);
  for (int64_t column = 0; column < block.queries; column += kLanes) {
    const int64_t diagonal = block.first_query + column - block.first_key;
    const IntVec first = lane_indices() + near(diagonal - sequence.before);
    const IntVec last_of_band = lane_indices() + near(diagonal + sequence.after);
    const IntVec last = last_of_band > last_of_prefix ? last_of_band : last_of_prefix;
    for (int32_t row = 0; row < block.keys; ++row) {
      float* score = scores + (row * kBlock) + column;
      const Vec hidden = splat(-kInfinity);
      store(score, first > row ? hidden : last < row ? hidden : load(score));
    }
  }
}

}  // namespace

void load_mask_rows(const AttentionParams& params, const ScoreBlock& block, float* target, int64_t stride) {
  const bool adds = params.mask.is_given();
  if (adds) pack_left(part_of(params.mask, block), block.queries, block.keys, Word::Float, target, stride);
  for (int64_t query = 0; query < block.queries; ++query, target += stride) {
    if (!adds || params.mask_scale != 1) {
      for (int64_t key = 0; key < block.keys; key += kLanes) {
        store(target + key, adds ? load(target + key) * params.mask_scale : Vec{});
      }
    }
    if (params.hidden.is_given()) hide_scores(params, block, block.first_query + query, target);
  }
}

bool compute_scores(const AttentionParams& params, const ScoreBlock& block, Word word, const float* key,
                    int64_t key_stride, const float* query, float* scores, float* spare) {
  const AttentionSequence& sequence = block.sequence;
  const int64_t end_query = block.first_query + block.queries;
  const int64_t end_key = block.first_key + block.keys;
  const KeyRange seen_by_any = sequence.visible(block.first_query, end_query);
  if (seen_by_any.end <= block.first_key || seen_by_any.begin >= end_key) return false;
  const bool masked = has_masks(params);
  if (masked && !load_mask(params, block, spare, scores)) return false;
  multiply_plain({block.keys, block.queries, words_of_key(params, word)}, {key, key_stride}, {query, kBlock},
                 {scores, kBlock}, false, word);
  const float scale = params.scale / deferred_scale(params);
  for (int64_t column = 0; column < block.queries && (masked || scale != 1); column += kLanes) {
    for (int64_t index = column, end = block.keys * kBlock; index < end; index += kBlock) {
      Vec score = load(scores + index) * scale;
      if (masked) score += load(spare + index);
      store(scores + index, score);
    }
  }
  if (sequence.visible(block.first_query, block.first_query + 1).end < end_key ||
      sequence.visible(end_query - 1, end_query).begin > block.first_key) {
    hide_outside_band(block, scores);
  }
  return true;
}

void pair_rows(const float* source, int64_t rows, int64_t columns, float* target) {
  for (int64_t row = 0; row < rows; row += 2) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const float* first = source + (row * kBlock) + column;
      Vec halves = round_to_pairs(load(first), row + 1 < rows ? load(first + kBlock) : Vec{});
#if defined(__AVX512F__)
      const IntVec order = lane_indices() | ((lane_indices() + static_cast<int32_t>(kLanes)) << 16);
      halves = (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)halves);
#endif
      store(target + (row / 2 * kBlock) + column, halves);
    }
  }
}

void pair_columns(const float* source, int64_t rows, int64_t columns, float* target) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += 2 * kLanes) {
      const float* first = source + (row * kBlock) + column;
      const int64_t left = columns - column;
      const Vec low = load(first, std::min(left, kLanes));
      const Vec high = load(first + kLanes, std::clamp<int64_t>(left - kLanes, 0, kLanes));
      store(target + (row * kBlock) + (column / 2), round_to_pairs(low, high));
    }
  }
}

}  // namespace npu::kernels
