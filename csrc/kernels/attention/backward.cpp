// Recomputes the probabilities P a block at a time from the saved denominators. With D the dropout factors:
//   grad_value = (P D)^T grad_out
//   grad_scores = P (D (grad_out value^T) - delta), where delta is the row sum of grad_out * out
//   grad_query = scale grad_scores key, grad_key = scale grad_scores^T query
//   grad_sink = -sum(P_sink delta) over the head's queries
// See Note [Transposed scores].

#include <cmath>

#include "kernels/attention/blocks.h"
#include "kernels/scratch.h"

namespace npu::kernels {
namespace {

// The float32 gradients of one head's keys and values.
struct KeySums {
  int64_t key_stride;
  int64_t value_stride;
  int64_t size;
  int64_t value_offset;

  KeySums(const AttentionParams& params, int64_t keys)
      : key_stride(round_up(params.key_size, kLanes)),
        value_stride(round_up(params.value_size, kLanes)),
        size(keys * (key_stride + value_stride)),
        value_offset(keys * key_stride) {}

  void write(const AttentionParams& params, const AttentionGradients& gradients, const AttentionSequence& sequence,
             int64_t head, const float* sums) const {
    store_matrix(key_rows(gradients.grad_key, sequence, head), sequence.keys, params.key_size, sums, key_stride,
                 params.scale);
    store_matrix(key_rows(gradients.grad_value, sequence, head), sequence.keys, params.value_size, sums + value_offset,
                 value_stride);
  }
};

class BackwardSpan {
 public:
  BackwardSpan(const AttentionParams& params, const AttentionGradients& gradients, Carver& memory)
      : params_(params),
        gradients_(gradients),
        layout_(params, 0),
        word_(gradients.grad_out.matrix.dtype == params.query.matrix.dtype
                  ? plain_word_for(params.query.matrix.dtype, params.key.matrix.dtype)
                  : Word::Float),
        key_(memory.take(kBlock * layout_.key_stride)),
        key_columns_(memory.take(params.key_size * kBlock)),
        value_(memory.take(kBlock * layout_.value_stride)),
        wide_grad_out_(memory.take(kBlock * layout_.value_stride)),
        scores_(memory.take(kBlock * kBlock)),
        grad_scores_(memory.take(kBlock * kBlock)),
        spare_(memory.take(kBlock * kBlock)) {
    const auto take = [&](int64_t stride) { return memory.take(kBlock * stride); };
    for (QueryBlock& block : blocks_) {
      block = {take(layout_.key_stride),
               take(layout_.key_stride),
               take(layout_.value_stride),
               take(layout_.value_stride),
               take(layout_.key_stride),
               take(1),
               take(1),
               take(1)};
    }
  }

  // One span of one head's queries. Adds its share of the keys' and values' gradients to `sums`, and returns its share
  // of the sink's.
  float run(const AttentionSequence& sequence, int64_t head, int64_t first, float* sums) {
    layout_ = KeySums(params_, sequence.keys);
    const int64_t key_head = key_head_of(params_, head);
    const int64_t end = std::min(sequence.queries, first + kSpan);
    float grad_sink = 0;
    for (int64_t query = first; query < end; query += kBlock) {
      const ScoreBlock block{sequence, head, query, std::min(kBlock, end - query), 0, 0};
      prepare(block, blocks_[(query - first) / kBlock]);
      if (params_.sinks.is_given()) grad_sink += sink_gradient(block, blocks_[(query - first) / kBlock]);
    }
    const KeyRange visible = sequence.visible(first, end);
    for (int64_t key = visible.begin; key < visible.end; key += kBlock) {
      const int64_t keys = std::min(kBlock, visible.end - key);
      const Matrix source = key_rows(params_.key, sequence, key_head, key);
      pack_left(source, keys, params_.key_size, word_, key_, layout_.key_stride);
      pack_left(source.transposed(), params_.key_size, keys, word_, key_columns_, kBlock);
      pack_left(key_rows(params_.value, sequence, key_head, key), keys, params_.value_size, word_, value_,
                layout_.value_stride);
      for (int64_t query = first; query < end; query += kBlock) {
        propagate({sequence, head, query, std::min(kBlock, end - query), key, keys}, blocks_[(query - first) / kBlock],
                  sums);
      }
    }
    for (int64_t query = first; query < end; query += kBlock) {
      store_matrix(query_rows(gradients_.grad_query, sequence, head, query).transposed(), params_.key_size,
                   std::min(kBlock, end - query), blocks_[(query - first) / kBlock].grad_query, kBlock, params_.scale);
    }
    return grad_sink;
  }

 private:
  struct QueryBlock {
    float* query;
    float* query_transposed;
    float* grad_out;
    float* grad_out_transposed;
    float* grad_query;  // transposed
    float* log_sums;
    float* corrections;  // the rest of the logarithm, which is too small to add to it
    float* deltas;
  };

  void prepare(const ScoreBlock& block, const QueryBlock& state) {
    const int64_t queries = block.queries;
    const Matrix query = query_rows(params_.query, block.sequence, block.head, block.first_query);
    const Matrix grad_out = query_rows(gradients_.grad_out, block.sequence, block.head, block.first_query);
    const Matrix out = query_rows(gradients_.out, block.sequence, block.head, block.first_query);
    pack_right(query, queries, params_.key_size, word_, state.query, layout_.key_stride);
    pack_right(query.transposed(), params_.key_size, queries, word_, state.query_transposed, kBlock);
    pack_right(grad_out, queries, params_.value_size, word_, state.grad_out, layout_.value_stride);
    pack_right(grad_out.transposed(), params_.value_size, queries, word_, state.grad_out_transposed, kBlock);
    std::fill_n(state.grad_query, params_.key_size * kBlock, 0.0F);
    load_statistics(block, state);
    std::fill_n(state.deltas, kBlock, 0.0F);
    // No values are packed yet, so their room serves.
    const int64_t stride = layout_.value_stride;
    pack_left(out, queries, params_.value_size, Word::Float, value_, stride);
    pack_left(grad_out, queries, params_.value_size, Word::Float, wide_grad_out_, stride);
    for (int64_t row = 0; row < queries; ++row) {
      Vec sum{};
      for (int64_t index = row * stride; index < (row + 1) * stride; index += kLanes) {
        sum += load(value_ + index) * load(wide_grad_out_ + index);
      }
      state.deltas[row] = reduce_sum(sum);
    }
  }

  void load_statistics(const ScoreBlock& block, const QueryBlock& state) {
    const SoftmaxStatistics<const float*>& statistics = gradients_.statistics;
    std::fill_n(state.log_sums, kBlock, 0.0F);
    std::fill_n(state.corrections, kBlock, 0.0F);
    for (int64_t query = 0; query < block.queries; ++query) {
      const int64_t offset = statistics.offset(params_, block.sequence, block.head, block.first_query + query);
      const float log_sum = (statistics.log_sums != nullptr ? statistics.log_sums : statistics.largest)[offset];
      if (log_sum == -kInfinity) continue;
      state.log_sums[query] = log_sum;
      if (statistics.log_sums == nullptr) state.corrections[query] = statistics.totals[offset];
    }
    if (statistics.log_sums != nullptr && !sum_imprecise_rows(block, state)) return;
    for (int64_t column = 0; column < block.queries; column += kLanes) {
      const Vec total = load(state.corrections + column);
      store(state.corrections + column, total == 0 ? Vec{} : log(total));
    }
  }

  float sink_gradient(const ScoreBlock& block, const QueryBlock& state) const {
    const float sink = sink_of(params_, block.head);
    Vec sum{};
    for (int64_t column = 0; column < block.queries; column += kLanes) {
      const Vec share = softmax_weight(sink - load(state.log_sums + column) - load(state.corrections + column));
      sum -= first_lanes(share * load(state.deltas + column), block.queries - column, 0);
    }
    return reduce_sum(sum);
  }

  // A row that is all masked by a large finite number has a logarithm too large to hold its sum, so that is redone.
  bool sum_imprecise_rows(ScoreBlock block, const QueryBlock& state) {
    constexpr float kLargestPrecise = 512;
    if (std::none_of(state.log_sums, state.log_sums + kBlock, [](float x) { return std::abs(x) > kLargestPrecise; }))
      return false;
    const Matrix key = key_rows(params_.key, block.sequence, key_head_of(params_, block.head));
    const int64_t end_key = block.sequence.visible(block.first_query, block.first_query + block.queries).end;
    for (; block.first_key < end_key; block.first_key += kBlock) {
      block.keys = std::min(kBlock, end_key - block.first_key);
      pack_left(key.from(block.first_key, 0), block.keys, params_.key_size, word_, key_, layout_.key_stride);
      if (!compute_scores(params_, block, word_, key_, layout_.key_stride, state.query_transposed, scores_, spare_))
        continue;
      for (int64_t column = 0; column < block.queries; column += kLanes) {
        Vec total = load(state.corrections + column);
        for (int64_t index = column; index < block.keys * kBlock; index += kBlock) {
          total += softmax_weight(scaled(load(scores_ + index)) - load(state.log_sums + column));
        }
        store(state.corrections + column, total);
      }
    }
    return true;
  }

  // Rounded, as the largest score was.
  Vec scaled(Vec score) const { return opaque(score * deferred_scale(params_)); }

  void propagate(const ScoreBlock& block, const QueryBlock& state, float* sums) {
    if (!compute_scores(params_, block, word_, key_, layout_.key_stride, state.query_transposed, scores_, spare_))
      return;
    multiply_plain({block.keys, block.queries, words_in(params_.value_size, word_)}, {value_, layout_.value_stride},
                   {state.grad_out_transposed, kBlock}, {grad_scores_, kBlock}, false, word_);
    differentiate_softmax(block, state);
    if (gradients_.grad_mask.is_given()) {
      const OutputMatrix target = gradients_.grad_mask.of(block.sequence.entry, block.head);
      store_matrix(target.from(block.first_query, block.first_key).transposed(), block.keys, block.queries,
                   grad_scores_, kBlock, params_.mask_scale);
    }
    const float* grad_scores_as_right = grad_scores_;
    if (word_ != Word::Float) {
      pair_rows(grad_scores_, block.keys, block.queries, spare_);
      grad_scores_as_right = spare_;
      pair_columns(grad_scores_, block.keys, block.queries, grad_scores_);
      pair_columns(scores_, block.keys, block.queries, scores_);
    }
    const int64_t key_stride = layout_.key_stride;
    const int64_t value_stride = layout_.value_stride;
    const int64_t depth = words_in(block.queries, word_);
    float* grad_key = sums + (block.first_key * key_stride);
    float* grad_value = sums + layout_.value_offset + (block.first_key * value_stride);
    multiply_plain({block.keys, params_.value_size, depth}, {scores_, kBlock}, {state.grad_out, value_stride},
                   {grad_value, value_stride}, true, word_);
    multiply_plain({block.keys, params_.key_size, depth}, {grad_scores_, kBlock}, {state.query, key_stride},
                   {grad_key, key_stride}, true, word_);
    multiply_plain({params_.key_size, block.queries, words_in(block.keys, word_)}, {key_columns_, kBlock},
                   {grad_scores_as_right, kBlock}, {state.grad_query, kBlock}, true, word_);
  }

  // The scores become P D, and the gradient of P D becomes the scores'.
  void differentiate_softmax(const ScoreBlock& block, const QueryBlock& state) {
    const bool drops = params_.dropout > 0;
    if (drops) draw_dropout(params_, block, spare_);
    float* scores = scores_;
    float* grad_scores = grad_scores_;
    const float* factors = spare_;
    const float scale = deferred_scale(params_);
    for (int64_t column = 0; column < block.queries; column += kLanes) {
      const Vec log_sum = load(state.log_sums + column);
      const Vec correction = load(state.corrections + column);
      const Vec delta = load(state.deltas + column);
      for (int64_t index = column, end = block.keys * kBlock; index < end; index += kBlock) {
        const Vec probability = softmax_weight(opaque(load(scores + index) * scale) - log_sum - correction);
        const Vec factor = drops ? load(factors + index) : splat(1);
        store(scores + index, probability * factor);
        store(grad_scores + index, probability * ((load(grad_scores + index) * factor) - delta));
      }
    }
  }

  const AttentionParams& params_;
  const AttentionGradients& gradients_;
  KeySums layout_;  // of the current sequence
  Word word_;
  float* key_;
  float* key_columns_;  // with words along the keys
  float* value_;
  float* wide_grad_out_;
  float* scores_;
  float* grad_scores_;
  float* spare_;
  QueryBlock blocks_[kSpanBlocks]{};
};

// sums[0, size) += the other parts, each `stride` further on, in a fixed order.
void add_parts(float* sums, int64_t parts, int64_t stride, int64_t size) {
  for (int64_t index = 0; index < size; index += kLanes) {
    Vec total{};
    for (int64_t part = 0; part < parts; ++part) total += load(sums + (part * stride) + index);
    store(sums + index, total);
  }
}

}  // namespace

void attention_backward(const AttentionParams& params, const AttentionGradients& gradients) {
  const Sequences sequences = sequences_of(params);
  int64_t most_queries = 1;
  int64_t most_keys = 0;
  int64_t pairs = 0;
  for (const AttentionSequence& sequence : sequences) {
    most_queries = std::max(most_queries, sequence.queries);
    most_keys = std::max(most_keys, sequence.keys);
    pairs += (sequence.queries + kLanes) * sequence.keys;
  }
  const int64_t room = KeySums(params, most_keys).size;
  const int64_t key_heads = std::ssize(sequences) * params.key_heads;
  const int64_t group = params.heads / params.key_heads;
  // A task owns a head of keys. Where those are few, several share one, and their sums are added in a fixed order.
  const int64_t parts = std::min(group * ceil_div(most_queries, kSpan), ceil_div(4, key_heads));
  const int64_t tasks = key_heads * parts;
  const Scratch<float> shared_sums(parts > 1 ? tasks * room : 0);
  std::vector<float> sink_shares(gradients.grad_sinks != nullptr ? tasks * group : 0);
  Carver measure;
  const BackwardSpan sizes(params, gradients, measure);
  const auto run = [&](int64_t begin, int64_t end) {
    const Scratch<float> scratch(measure.used() + (parts > 1 ? 0 : room));
    Carver memory(scratch.data());
    BackwardSpan worker(params, gradients, memory);
    for (int64_t task = begin; task < end; ++task) {
      const AttentionSequence& sequence = sequences[task / parts / params.key_heads];
      const int64_t key_head = task / parts % params.key_heads;
      const int64_t spans = ceil_div(sequence.queries, kSpan);
      const KeySums layout(params, sequence.keys);
      float* sums = parts > 1 ? shared_sums.data() + (task * room) : scratch.data() + measure.used();
      std::fill_n(sums, layout.size, 0.0F);
      for (int64_t unit = task % parts; unit < group * spans; unit += parts) {
        const float share = worker.run(sequence, (key_head * group) + (unit / spans), unit % spans * kSpan, sums);
        if (!sink_shares.empty()) sink_shares[(task * group) + (unit / spans)] += share;
      }
      if (parts == 1) layout.write(params, gradients, sequence, key_head, sums);
    }
  };
  parallel_chunks(tasks, 2 * params.heads * pairs * KeySums(params, 1).size / tasks, run);
  if (gradients.grad_sinks != nullptr) std::fill_n(gradients.grad_sinks, params.heads, 0.0F);
  for (int64_t index = 0; index < std::ssize(sink_shares); ++index) {
    gradients.grad_sinks[(index / group / parts % params.key_heads * group) + (index % group)] += sink_shares[index];
  }
  if (parts == 1) return;
  parallel_chunks(key_heads, room * kLanes, [&](int64_t begin, int64_t end) {
    for (int64_t key_head = begin; key_head < end; ++key_head) {
      const AttentionSequence& sequence = sequences[key_head / params.key_heads];
      const KeySums layout(params, sequence.keys);
      float* sums = shared_sums.data() + (key_head * parts * room);
      add_parts(sums, parts, room, layout.size);
      layout.write(params, gradients, sequence, key_head % params.key_heads, sums);
    }
  });
}

}  // namespace npu::kernels
