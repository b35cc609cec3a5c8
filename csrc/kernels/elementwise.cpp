#include "kernels/elementwise.h"

#include "kernels/convert.h"
#include "kernels/copy.h"
#include "kernels/parallel.h"
#include "kernels/simd.h"

namespace npu::kernels {
namespace {

constexpr int64_t kArenaElements = 8192;
constexpr int64_t kSmallestTile = kArenaElements / kMaxProgramValues;
constexpr int64_t kLargestTile = 1024;
constexpr int64_t kLargestChainTile = 512;  // its tiles must stay in the L1 cache from step to step
// Shorter rows are gathered several to a tile. Longer ones are used where they lie.
constexpr int64_t kLongRow = 512;
constexpr int64_t kCacheLine = 64;

// Whether the operand's offset is the loop's position times `step`.
bool is_linear(const LoopShape& shape, const LoopStrides& strides, int64_t step) {
  for (int dim = 0; dim < shape.dims; ++dim) {
    if (strides[dim] != step) return false;
    step *= shape.sizes[dim];
  }
  return true;
}

template <class T>
class TileRunner {
 public:
  TileRunner(std::span<const Step> steps, const ElementwiseLoop& loop, bool prefetches)
      : steps_(steps), loop_(loop), row_at_a_time_(loop.shape.dims == 1 || loop.shape.sizes[0] >= kLongRow) {
    const int64_t buffers = assign_buffers();
    tile_ = std::min(steps.size() > 1 ? kLargestChainTile : kLargestTile,
                     kArenaElements / buffers / kSmallestTile * kSmallestTile);
    for (size_t index = 0; index < loop.operands.size(); ++index) {
      const Operand& operand = loop.operands[index];
      if (operand.data == nullptr) {
        std::fill_n(buffer(index), kLanes,
                    std::is_same_v<T, float> ? static_cast<T>(operand.real) : static_cast<T>(operand.integer));
        values_[index] = {buffer(index), 0};
      }
      one_run_[index] =
          row_at_a_time_ || is_linear(loop.shape, operand.strides, 1) || is_linear(loop.shape, operand.strides, 0);
      const auto is_same = [&](uint8_t other) { return loop.operands[other].data == operand.data; };
      if (prefetches && operand.data != nullptr && is_linear(loop.shape, operand.strides, 1) &&
          std::none_of(streamed_, streamed_ + streamed_count_, is_same)) {
        streamed_[streamed_count_++] = index;
      }
    }
  }

  void run(int64_t begin, int64_t end) {
    for (LoopCursor cursor(loop_.shape, begin); begin < end;) {
      int64_t count = std::min(tile_, end - begin);
      if (row_at_a_time_) count = std::min(count, cursor.left_in_row());
      ahead_ = begin + count;
      run_tile(cursor, count);
      begin += count;
      if (row_at_a_time_) {
        cursor.advance(count);
      } else {
        cursor = LoopCursor(loop_.shape, begin);
      }
    }
  }

 private:
  static constexpr DType kType = std::is_same_v<T, float> ? DType::Float32 : DType::Int64;

  T* buffer(size_t value) { return arena_ + (buffers_[value] * tile_); }

  // A step's result takes over the buffer of one that nothing reads later, so that long chains keep long tiles.
  int64_t assign_buffers() {
    const size_t first = loop_.operands.size();
    int count = 0;
    for (; count < loop_.inputs; ++count) buffers_[count] = count;
    uint8_t last_reader[kMaxProgramValues]{};
    for (size_t step = 0; step < steps_.size(); ++step) {
      for (int index = 0; index < steps_[step].function->arity; ++index)
        last_reader[steps_[step].arguments[index]] = step;
    }
    for (size_t step = 0; step < steps_.size(); ++step) {
      size_t dead = first;
      while (dead < first + step && last_reader[dead] > step) ++dead;
      buffers_[first + step] = dead < first + step ? buffers_[dead] : count++;
      if (dead < first + step) last_reader[dead] = UINT8_MAX;
    }
    return count;
  }

  T* in_place(size_t index, const LoopCursor& cursor) const {
    const Operand& operand = loop_.operands[index];
    if (!one_run_[index] || operand.dtype != kType || operand.strides[0] != 1) return nullptr;
    return static_cast<T*>(operand.data) + cursor.offset(operand.strides);
  }

  // Calls `body(memory, its layout, tile, its layout, patch)` for each evenly strided patch of the operand.
  template <class Body>
  void for_each_patch(size_t index, const LoopCursor& start, T* tile, int64_t count, const Body& body) const {
    const Operand& operand = loop_.operands[index];
    const PatchLayout layout{operand.dtype, operand.strides[0], operand.strides[1]};
    const auto memory_at = [&](const LoopCursor& at) {
      return advance(operand.data, operand.dtype, at.offset(operand.strides));
    };
    if (one_run_[index]) return body(memory_at(start), layout, tile, {kType, 1, count}, {count, 1});
    LoopCursor cursor = start;
    for (int64_t done = 0; done < count;) {
      void* memory = memory_at(cursor);
      const Patch patch = cursor.take_patch(count - done);
      body(memory, layout, tile + done, {kType, 1, patch.length}, patch);
      done += patch.elements();
    }
  }

  TileArgument<T> fetch(size_t index, const LoopCursor& cursor, int64_t count) {
    if (const T* data = in_place(index, cursor)) return {data, -1};
    const bool repeats = one_run_[index] && loop_.operands[index].strides[0] == 0;
    for_each_patch(index, cursor, buffer(index), repeats ? kLanes : count,
                   [](const void* memory, PatchLayout from, T* tile, PatchLayout to, Patch patch) {
                     convert_patch(tile, to, memory, from, patch);
                   });
    return {buffer(index), repeats ? 0 : -1};
  }

  // A chain touches memory only at its ends, so each step fetches a share of the next tile.
  void prefetch_share() {
    const int64_t share = ceil_div(tile_, std::ssize(steps_));
    for (int position = 0; position < streamed_count_; ++position) {
      const Operand& operand = loop_.operands[streamed_[position]];
      const int64_t size = size_of(operand.dtype);
      const uintptr_t first = reinterpret_cast<uintptr_t>(operand.data) + (ahead_ * size);
      for (int64_t byte = 0; byte < share * size; byte += kCacheLine)
        __builtin_prefetch(reinterpret_cast<const void*>(first + byte), 0, 2);
    }
    ahead_ += share;
  }

  void run_tile(const LoopCursor& cursor, int64_t count) {
    for (int index = 0; index < loop_.inputs; ++index) {
      if (loop_.operands[index].data != nullptr) values_[index] = fetch(index, cursor, count);
    }
    size_t value = loop_.operands.size();
    for (const Step& step : steps_) {
      if (streamed_count_ > 0) prefetch_share();
      T* direct = step.output >= 0 ? in_place(step.output, cursor) : nullptr;
      T* result = direct != nullptr ? direct : buffer(value);
      TileArgument<T> arguments[kMaxArity];
      for (int index = 0; index < step.function->arity; ++index) arguments[index] = values_[step.arguments[index]];
      if constexpr (std::is_same_v<T, float>) {
        step.function->real(result, arguments, count);
        if (step.rounding != DType::Float32) round_tile(result, step.rounding, count);
      } else {
        step.function->integer(result, arguments, count);
      }
      if (step.output >= 0 && direct == nullptr) for_each_patch(step.output, cursor, result, count, convert_patch);
      values_[value++] = {result, -1};
    }
  }

  static void round_tile(float* tile, DType dtype, int64_t count) {
    const auto round = [&](auto type) {
      for_each_vector(count, [&](int64_t at, auto lanes) {
        store(tile + at, rounded_to<decltype(type)>(load(tile + at, lanes)), lanes);
      });
    };
    dtype == DType::Float16 ? round(Half{}) : round(BFloat16{});
  }

  alignas(64) T arena_[kArenaElements];
  TileArgument<T> values_[kMaxProgramValues];
  bool one_run_[kMaxProgramValues];
  uint8_t buffers_[kMaxProgramValues];
  uint8_t streamed_[kMaxProgramValues];  // the operands to prefetch
  int streamed_count_ = 0;
  int64_t ahead_ = 0;  // the loop position to prefetch next
  std::span<const Step> steps_;
  const ElementwiseLoop& loop_;
  int64_t tile_;
  bool row_at_a_time_;
};

bool is_transposed(const Operand& operand) { return operand.strides[0] > 1 && operand.strides[1] == 1; }

// Runs one step with its function for rows.
class RowRunner {
 public:
  static bool suits(const Step& step, const ElementwiseLoop& loop) {
    if (loop.integer || step.output < 0 || loop.shape.sizes[0] < kShortestRow) return false;
    const Operand& output = loop.operands[step.output];
    const auto has_rows = [](const Operand& each) {
      return each.data == nullptr || (is_compute_type(each.dtype) && (each.strides[0] <= 1 || is_transposed(each)));
    };
    return output.strides[0] == 1 && (step.rounding == DType::Float32 || step.rounding == output.dtype) &&
           std::ranges::all_of(loop.operands, has_rows);
  }

  RowRunner(const Step& step, const ElementwiseLoop& loop) : step_(step), loop_(loop) {}

  void run(int64_t begin, int64_t end) const {
    const int arity = step_.function->arity;
    for (LoopCursor cursor(loop_.shape, begin); begin < end;) {
      RowOperand rows[kMaxArity + 1];
      bool transposes = false;
      for (int index = 0; index <= arity; ++index) {
        const Operand& each = operand(index);
        rows[index] = each.data == nullptr ? RowOperand{const_cast<float*>(&each.real), DType::Float32, true, 0}
                                           : RowOperand{advance(each.data, each.dtype, cursor.offset(each.strides)),
                                                        each.dtype, each.strides[0] == 0, each.strides[1]};
        transposes |= is_transposed(each);
      }
      const Patch patch = cursor.take_patch(end - begin);
      if (patch.length < kLanes) {
        TileRunner<float>({&step_, 1}, loop_, false).run(begin, begin + patch.length);
      } else if (transposes) {
        run_in_blocks(rows, patch);
      } else {
        step_.function->rows(rows, patch);
      }
      begin += patch.elements();
    }
  }

 private:
  static constexpr int64_t kShortestRow = 2 * kLanes;

  const Operand& operand(int index) const {
    return loop_.operands[index < step_.function->arity ? step_.arguments[index] : step_.output];
  }

  // Transposed arguments are turned a block at a time, which uses whole cache lines of theirs.
  [[gnu::noinline]] void run_in_blocks(const RowOperand* rows, Patch patch) const {
    constexpr int64_t kHeight = 32;
    constexpr int64_t kWidth = 64;
    alignas(64) float turned[kMaxArity][kHeight * (kWidth + kLanes)];
    for (int64_t top = 0; top < patch.rows; top += kHeight) {
      for (int64_t left = 0; left < patch.length;) {
        const int64_t rest = patch.length - left;
        const Patch block{rest < kWidth + kLanes ? rest : kWidth, std::min(kHeight, patch.rows - top)};
        RowOperand part[kMaxArity + 1];
        for (int index = 0; index <= step_.function->arity; ++index) {
          const Operand& each = operand(index);
          part[index] = rows[index];
          if (each.data == nullptr) continue;
          part[index].data = advance(rows[index].data, each.dtype, (left * each.strides[0]) + (top * each.strides[1]));
          if (!is_transposed(each)) continue;
          transpose_patch(turned[index], part[index].data, each.strides[0], each.dtype, block);
          part[index] = {turned[index], each.dtype, false, block.length};
        }
        step_.function->rows(part, block);
        left += block.length;
      }
    }
  }

  const Step& step_;
  const ElementwiseLoop& loop_;
};

}  // namespace

void run_elementwise_loop(std::span<const Step> steps, const ElementwiseLoop& loop, bool is_cached) {
  const bool prefetches = steps.size() > 1 && !is_cached;
  const bool by_rows = steps.size() == 1 && RowRunner::suits(steps.front(), loop);
  // Whole tiles, so that threads share no cache line and results do not depend on their number.
  const int64_t elements = loop.shape.elements();
  parallel_for(ceil_div(elements, kLargestTile), kGrainElements / kLargestTile, [&](int64_t first, int64_t last) {
    const int64_t begin = first * kLargestTile;
    const int64_t end = std::min(elements, last * kLargestTile);
    if (by_rows) return RowRunner(steps.front(), loop).run(begin, end);
    if (loop.integer) return TileRunner<int64_t>(steps, loop, prefetches).run(begin, end);
    TileRunner<float>(steps, loop, prefetches).run(begin, end);
  });
}

void elementwise(std::span<const Step> steps, std::span<const ElementwiseLoop> loops) {
  parallel_over_items(loops, elements_in, [&](const ElementwiseLoop& loop) {
    run_elementwise_loop(steps, loop, elements_in(loop) <= kLargestCachedLoop);
  });
}

}  // namespace npu::kernels
