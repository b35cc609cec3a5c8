// A step is cut into blocks of samples and units. A block multiplies by its part of the recurrent weight and runs its
// cells at once, so a step is one parallel region, and each thread keeps its part of the packed weight in its cache.

#include "kernels/gemm/panel_product.h"
#include "kernels/gemm/tile.h"
#include "kernels/parallel.h"
#include "kernels/rnn.h"
#include "kernels/rnn/cells.h"
#include "kernels/staging.h"

namespace npu::kernels {
namespace recurrence {
namespace {

constexpr int64_t kBlockRows = 4 * kTileRows;

struct Block {
  int64_t row;
  int64_t rows;
  int64_t unit;
  int64_t units;
};

// `depth` is the multiply-adds for each unit of a sample.
void for_each_block(const RnnShape& shape, int64_t depth, const auto& body) {
  const int64_t strips = ceil_div(shape.hidden, kTileColumns);
  const int64_t height = ceil_div(shape.batch, ceil_div(shape.batch, strips < 2 ? kBlockRows / 2 : kBlockRows));
  const int64_t bands = ceil_div(shape.batch, height);
  // In streamed elements. A product of few rows takes as long as loading the weight does.
  const int64_t cost =
      std::min(shape.hidden, kTileColumns) * ((8 * height) + (std::max<int64_t>(height, 3) * depth / 8));
  parallel_for(strips * bands, grain_for(cost), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = (index % bands) * height;
      const int64_t unit = (index / bands) * kTileColumns;
      body(Block{row, std::min(height, shape.batch - row), unit, std::min(kTileColumns, shape.hidden - unit)});
    }
  });
}

// `parts` matrices of [depth, hidden], `part_stride` apart, packed once for all steps.
class PackedWeight {
 public:
  PackedWeight(const Matrix& first, int64_t depth, int64_t hidden, int64_t parts, int64_t part_stride)
      : dtype_(first.dtype),
        word_(plain_word_for(dtype_, dtype_)),
        depth_(depth),
        words_(words_in(depth, word_)),
        parts_(parts),
        panels_(parts * words_ * round_up(hidden, kTileColumns)) {
    parallel_for(ceil_div(hidden, kTileColumns), grain_for(parts * depth * kTileColumns),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t unit = begin * kTileColumns; unit < end * kTileColumns; unit += kTileColumns) {
                     for (int64_t part = 0; part < parts; ++part) {
                       pack_right(first.from(0, (part * part_stride) + unit), depth,
                                  std::min(kTileColumns, hidden - unit), word_, panel(unit, part), kTileColumns);
                     }
                   }
                 });
  }

  // sums[row, part, unit], with kTileColumns units, from the block's rows of left[batch, depth].
  void multiply(const void* left, const Block& block, float* sums) const {
    const Matrix rows = Matrix{left, dtype_, depth_}.from(block.row, 0);
    const bool in_place = dtype_ == DType::Float32;
    const int64_t stride = in_place ? depth_ : round_up(words_, kLanes) + kLanes;
    const LocalScratch<float> packed(in_place ? 0 : block.rows * stride);
    if (!in_place) pack_left(rows, block.rows, depth_, word_, packed.data(), stride);
    for (int64_t part = 0; part < parts_; ++part) {
      multiply_plain(
          {block.rows, block.units, words_}, {in_place ? static_cast<const float*>(rows.data) : packed.data(), stride},
          {panel(block.unit, part), kTileColumns}, {sums + (part * kTileColumns), parts_ * kTileColumns}, false, word_);
    }
  }

 private:
  float* panel(int64_t unit, int64_t part) const {
    return panels_.data() + (((unit * parts_) + (part * kTileColumns)) * words_);
  }

  DType dtype_;
  Word word_;
  int64_t depth_;
  int64_t words_;
  int64_t parts_;
  Scratch<float> panels_;
};

// Addresses the operands of one step, which are [steps, batch, width * hidden] and may be absent.
template <class T>
struct Step {
  const RnnShape& shape;
  int64_t order;  // how many steps run before it

  int64_t offset(int64_t width, int64_t row, int64_t unit) const {
    const int64_t time = shape.reverse ? shape.steps - 1 - order : order;
    return (((time * shape.batch) + row) * width * shape.hidden) + unit;
  }
  T* at(void* data, int64_t width, int64_t row = 0, int64_t unit = 0) const {
    return data == nullptr ? nullptr : static_cast<T*>(data) + offset(width, row, unit);
  }
  const T* at(const void* data, int64_t width, int64_t row = 0, int64_t unit = 0) const {
    return data == nullptr ? nullptr : static_cast<const T*>(data) + offset(width, row, unit);
  }
  // The [batch, hidden] state that this step starts from.
  const T* before(const void* first, const void* all) const {
    return order == 0 ? static_cast<const T*>(first) : Step{shape, order - 1}.at(all, 1);
  }
};

template <class T>
void forward(const RnnShape& shape, const RnnForward& params) {
  const bool is_lstm = shape.kind == RnnKind::Lstm;
  const int64_t gates = gate_count(shape.kind);
  const int64_t hidden = shape.hidden;
  const FloatParameter input_bias({params.input_bias, shape.dtype}, gates * hidden, 0);
  const FloatParameter hidden_bias({params.hidden_bias, shape.dtype}, gates * hidden, 0);
  std::optional<PackedWeight> weight;
  if (params.weight != nullptr)
    weight.emplace(Matrix{params.weight, shape.dtype, 1, hidden}, hidden, hidden, gates, hidden);
  for (Step<T> step{shape, 0}; step.order < shape.steps; ++step.order) {
    const T* previous_h = step.before(params.first_h, params.h);
    const T* state = is_lstm ? step.before(params.first_c, params.c) : previous_h;
    for_each_block(shape, weight ? gates * hidden : 0, [&](const Block& block) {
      alignas(64) float sums[kBlockRows * 4 * kTileColumns];
      if (weight) weight->multiply(previous_h, block, sums);
      for (int64_t row = block.row; row < block.row + block.rows; ++row) {
        float* row_sums = sums + ((row - block.row) * gates * kTileColumns);
        for (int64_t gate = 0; !weight && gate < gates; ++gate) {
          read_floats({params.hidden_gates, shape.dtype}, (((row * gates) + gate) * hidden) + block.unit, 1,
                      block.units, row_sums + (gate * kTileColumns));
        }
        const CellForward<T> cell{.hidden = hidden,
                                  .count = block.units,
                                  .input_gates = step.at(params.input_gates, gates, row, block.unit),
                                  .input_bias = input_bias.data() + block.unit,
                                  .hidden_gates = row_sums,
                                  .hidden_gate_stride = kTileColumns,
                                  .hidden_bias = hidden_bias.data() + block.unit,
                                  .state = state + (row * hidden) + block.unit,
                                  .h = step.at(params.h, 1, row, block.unit),
                                  .c = step.at(params.c, 1, row, block.unit),
                                  .workspace = step.at(params.workspace, workspace_count(shape.kind), row, block.unit)};
        is_lstm ? lstm_cell(cell) : gru_cell(cell);
      }
    });
  }
}

template <class T>
void backward(const RnnShape& shape, const RnnBackward& params) {
  const bool is_lstm = shape.kind == RnnKind::Lstm;
  const int64_t gates = gate_count(shape.kind);
  const int64_t hidden = shape.hidden;
  const LocalScratch<float> carry(shape.batch * hidden);
  if (params.grad_last_c == nullptr) {
    std::fill_n(carry.data(), shape.batch * hidden, 0.0F);
  } else {
    read_floats({params.grad_last_c, shape.dtype}, 0, 1, shape.batch * hidden, carry.data());
  }
  std::optional<PackedWeight> weight;
  if (shape.steps > 1) weight.emplace(Matrix{params.weight, shape.dtype, hidden}, gates * hidden, hidden, 1, 0);
  const T* next_grad_gates = nullptr;
  for (Step<T> step{shape, shape.steps - 1}; step.order >= 0; --step.order) {
    const T* previous_c = step.before(params.first_c, params.c);
    for_each_block(shape, weight ? gates * hidden : 0, [&](const Block& block) {
      alignas(64) float sums[kBlockRows * kTileColumns];
      if (weight && next_grad_gates != nullptr) {
        weight->multiply(next_grad_gates, block, sums);
      } else {
        std::fill_n(sums, block.rows * kTileColumns, 0.0F);
      }
      for (int64_t row = block.row; row < block.row + block.rows; ++row) {
        const CellBackward<T> cell{.hidden = hidden,
                                   .count = block.units,
                                   .grad_h = step.at(params.grad_h, 1, row, block.unit),
                                   .recurrent_grad = sums + ((row - block.row) * kTileColumns),
                                   .carry = carry.data() + (row * hidden) + block.unit,
                                   .previous_c = is_lstm ? previous_c + (row * hidden) + block.unit : nullptr,
                                   .c = step.at(params.c, 1, row, block.unit),
                                   .workspace = step.at(params.workspace, workspace_count(shape.kind), row, block.unit),
                                   .grad_input_gates = step.at(params.grad_input_gates, gates, row, block.unit),
                                   .grad_hidden_gates = step.at(params.grad_hidden_gates, gates, row, block.unit)};
        is_lstm ? lstm_cell_backward(cell) : gru_cell_backward(cell);
      }
    });
    next_grad_gates = step.at(is_lstm ? params.grad_input_gates : params.grad_hidden_gates, gates);
  }
  write_floats(carry.data(), shape.batch * hidden, {params.grad_first_state, shape.dtype});
}

}  // namespace
}  // namespace recurrence

void rnn(const RnnShape& shape, const RnnForward& params) {
  if (shape.batch == 0 || shape.hidden == 0) return;
  dispatch_compute_type(shape.dtype, [&]<class T>(T) { recurrence::forward<T>(shape, params); });
}

void rnn_backward(const RnnShape& shape, const RnnBackward& params) {
  if (shape.batch == 0 || shape.hidden == 0) return;
  dispatch_compute_type(shape.dtype, [&]<class T>(T) { recurrence::backward<T>(shape, params); });
}

}  // namespace npu::kernels
