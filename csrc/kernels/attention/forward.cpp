// One pass over the keys, keeping for each query its largest score so far, and the sum of weights and of weighted
// values relative to that score (Dao et al., "FlashAttention"). See Note [Transposed scores].

#include "kernels/attention/blocks.h"
#include "kernels/scratch.h"

namespace npu::kernels {
namespace {

class ForwardSpan {
 public:
  ForwardSpan(const AttentionParams& params, Carver& memory)
      : params_(params),
        word_(plain_word_for(params.query.matrix.dtype, params.key.matrix.dtype)),
        key_words_(words_in(params.key_size, word_)),
        key_stride_(round_up(key_words_ + round_up(words_in(params.rope_size, word_), kLanes), kLanes)),
        scale_(deferred_scale(params)),
        key_(memory.take(kBlock * key_stride_)),
        value_(memory.take(params.value_size * kBlock)),
        stage_(memory.take(params.table.data == nullptr
                               ? 0
                               : kBlock * std::max({params.key_size, params.rope_size, params.value_size}))),
        scores_(memory.take(kBlock * kBlock)),
        spare_(memory.take(kBlock * kBlock)) {
    for (QueryBlock& block : blocks_) {
      block = {memory.take(key_stride_ * kBlock), memory.take(params.value_size * kBlock), memory.take(kBlock),
               memory.take(kBlock), false};
    }
  }

  // Queries [first, end) of one head.
  void run(const AttentionSequence& sequence, int64_t head, int64_t first, int64_t end, const OutputHeads& out,
           const SoftmaxStatistics<float*>& statistics) {
    const auto for_each_block = [&](KeyRange keys, const auto& body) {
      for (int64_t query = first; query < end; query += kBlock) {
        body(ScoreBlock{sequence, head, query, std::min(kBlock, end - query), keys.begin, keys.size()},
             blocks_[(query - first) / kBlock]);
      }
    };
    for_each_block({}, [&](const ScoreBlock& block, QueryBlock& state) { start(block, state); });
    const KeyRange visible = sequence.visible(first, end);
    for (int64_t key = visible.begin; key < visible.end; key += kBlock) {
      const KeyRange keys{key, std::min(key + kBlock, visible.end)};
      pack_keys(sequence, key_head_of(params_, head), keys);
      for_each_block(keys, [&](const ScoreBlock& block, QueryBlock& state) { absorb(block, state); });
    }
    for_each_block({}, [&](const ScoreBlock& block, QueryBlock& state) { finish(block, state, out, statistics); });
  }

 private:
  struct QueryBlock {
    float* query;
    float* sums;  // [value_size, queries]
    float* largest;
    float* total;
    bool started;
  };

  void start(const ScoreBlock& block, QueryBlock& state) const {
    const auto pack = [&](const Heads& source, int64_t size, float* target) {
      pack_right(query_rows(source, block.sequence, block.head, block.first_query).transposed(), size, block.queries,
                 word_, target, kBlock);
    };
    pack(params_.query, params_.key_size, state.query);
    if (params_.rope_size > 0) pack(params_.query_rope, params_.rope_size, state.query + (key_words_ * kBlock));
    const float sink = sink_of(params_, block.head);
    std::fill_n(state.largest, kBlock, sink);
    std::fill_n(state.total, kBlock, sink == -kInfinity ? 0.0F : 1.0F);
    state.started = false;
  }

  void pack_keys(const AttentionSequence& sequence, int64_t key_head, KeyRange keys) {
    const auto rows = [&](const Heads& source, int64_t size) {
      return gather_keys(params_.table, source, sequence, key_head, keys, size, stage_);
    };
    pack_left(rows(params_.key, params_.key_size), keys.size(), params_.key_size, word_, key_, key_stride_);
    if (params_.rope_size > 0) {
      pack_left(rows(params_.key_rope, params_.rope_size), keys.size(), params_.rope_size, word_, key_ + key_words_,
                key_stride_);
    }
    pack_left(rows(params_.value, params_.value_size).transposed(), params_.value_size, keys.size(), word_, value_,
              kBlock);
  }

  void absorb(const ScoreBlock& block, QueryBlock& state) {
    if (!compute_scores(params_, block, word_, key_, key_stride_, state.query, scores_, spare_)) return;
    for (int64_t column = 0; column < block.queries; column += kLanes) weigh(block.keys, column, state);
    if (params_.dropout > 0) {
      draw_dropout(params_, block, spare_);
      for (int64_t row = 0; row < block.keys * kBlock; row += kBlock) {
        for (int64_t index = row; index < row + block.queries; index += kLanes) {
          store(scores_ + index, load(scores_ + index) * load(spare_ + index));
        }
      }
    }
    if (word_ != Word::Float) pair_rows(scores_, block.keys, block.queries, scores_);
    multiply_plain({params_.value_size, block.queries, words_in(block.keys, word_)}, {value_, kBlock},
                   {scores_, kBlock}, {state.sums, kBlock}, state.started, word_);
    state.started = true;
  }

  // Turns one vector of queries' scores into weights, and brings their earlier sums to the same scale.
  void weigh(int64_t keys, int64_t column, const QueryBlock& state) {
    float* scores = scores_ + column;
    const Vec before = load(state.largest + column);
    Vec largest = before;
    Vec other = load(scores + ((keys - 1) * kBlock));
#pragma GCC unroll 4
    for (int64_t key = 0; key + 1 < keys; key += 2) {
      largest = max(load(scores + (key * kBlock)), largest);
      other = max(load(scores + ((key + 1) * kBlock)), other);
    }
    largest = max(other, largest);
    const Vec shift = largest == -kInfinity ? Vec{} : largest;
    Vec total{};
    const SoftmaxWeight weight_of(scale_);
    const auto weigh_some = [&]<int kCount>(float* first) __attribute__((always_inline)) {
      Vec weights[kCount];
#pragma GCC unroll 4
      for (int each = 0; each < kCount; ++each) weights[each] = weight_of(load(first + (each * kBlock)) - shift);
#pragma GCC unroll 4
      for (int each = 0; each < kCount; ++each) {
        store(first + (each * kBlock), weights[each]);
        total += weights[each];
      }
    };
    int64_t key = 0;
    for (; key + 4 <= keys; key += 4) weigh_some.template operator()<4>(scores + (key * kBlock));
    for (; key < keys; ++key) weigh_some.template operator()<1>(scores + (key * kBlock));
    const Vec correction = weight_of(before - shift);
    store(state.largest + column, largest);
    store(state.total + column, (load(state.total + column) * correction) + total);
    if (state.started) scale_sums(state, column, correction);
  }

  void scale_sums(const QueryBlock& state, int64_t column, Vec factor) const {
    float* sums = state.sums + column;
    for (const float* end = sums + (params_.value_size * kBlock); sums != end; sums += kBlock) {
      store(sums, load(sums) * factor);
    }
  }

  void finish(const ScoreBlock& block, const QueryBlock& state, const OutputHeads& out,
              const SoftmaxStatistics<float*>& statistics) const {
    if (!state.started) std::fill_n(state.sums, params_.value_size * kBlock, 0.0F);
    for (int64_t column = 0; column < block.queries; column += kLanes) {
      const Vec total = load(state.total + column);
      store(state.largest + column, load(state.largest + column) * scale_);
      store(spare_ + column, load(state.largest + column) + log(total));
      scale_sums(state, column, total == 0 ? Vec{} : 1 / total);
    }
    for (int64_t query = 0; query < block.queries; ++query) {
      store_statistics(statistics, statistics.offset(params_, block.sequence, block.head, block.first_query + query),
                       state.largest[query], state.total[query], spare_[query]);
    }
    store_matrix(query_rows(out, block.sequence, block.head, block.first_query).transposed(), params_.value_size,
                 block.queries, state.sums, kBlock);
  }

  const AttentionParams& params_;
  Word word_;
  int64_t key_words_;
  int64_t key_stride_;
  float scale_;
  float* key_;
  float* value_;  // [value_size, keys]
  float* stage_;  // for keys from several pages
  float* scores_;
  float* spare_;
  QueryBlock blocks_[kSpanBlocks]{};
};

}  // namespace

void attention_forward(const AttentionParams& params, const OutputHeads& out,
                       const SoftmaxStatistics<float*>& statistics) {
  const Sequences sequences = sequences_of(params);
  int64_t long_spans = 0;
  for (const AttentionSequence& sequence : sequences) {
    check_pages(params.table, sequence);
    if (!has_few_queries(params, sequence)) long_spans += params.heads * ceil_div(sequence.queries, kSpan);
  }
  attend_with_few_queries(params, sequences, out, statistics);
  if (long_spans == 0) return;
  const int64_t span = long_spans < 4 * thread_count() && long_spans % thread_count() != 0 ? kBlock : kSpan;
  SequenceTasks tasks;
  for (const AttentionSequence& sequence : sequences) {
    if (has_few_queries(params, sequence)) continue;
    tasks.add(sequence, params.heads * ceil_div(sequence.queries, span),
              std::min(span, sequence.queries + kLanes) * sequence.keys * (params.key_size + params.value_size));
  }
  Carver measure;
  const ForwardSpan layout(params, measure);
  tasks.run_in_chunks([&](int64_t begin, int64_t end) {
    const Scratch<float> scratch(measure.used());
    Carver memory(scratch.data());
    ForwardSpan worker(params, memory);
    for (int64_t task = begin; task < end; ++task) {
      const auto [sequence, index] = tasks[task];
      const int64_t spans = ceil_div(sequence.queries, span);
      const int64_t first = index % spans * span;
      worker.run(sequence, index / spans, first, std::min(sequence.queries, first + span), out, statistics);
    }
  });
}

}  // namespace npu::kernels
