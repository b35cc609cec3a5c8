// Runs a plan: passes over the depth, whose strips the threads share.

#if defined(__AVX512F__)

#include "kernels/amx/finish.h"
#include "kernels/amx/pack.h"
#include "kernels/amx/plan.h"
#include "kernels/epilogue.h"
#include "kernels/parallel.h"
#include "kernels/scratch.h"
#include "kernels/work_ranges.h"

namespace npu::kernels::amx {
namespace {

struct Span {
  int64_t first, count;
};

Span span_of(int64_t size, int64_t first, int64_t most) { return {first, std::min(most, size - first)}; }

struct Operand {
  Matrix source;  // lines by depth
  int64_t lines;
  Side side;
  const float* packed;
};

// Whether the result is as good as the vectors' so far.
class Verdict {
 public:
  bool holds() const { return holds_.load(std::memory_order_relaxed); }
  void decline() { holds_ = false; }

  void note_least(Side side, float least) {
    std::atomic<float>& known = least_[static_cast<int>(side)];
    for (float before = known; least < before && !known.compare_exchange_weak(before, least);) {
    }
    // Then what a piece or a product loses below 2^-126 is less than half of the last place.
    constexpr double kLeast = 0x1p-102;
    if (std::min(least_[0].load(), 1.0F) * static_cast<double>(std::min(least_[1].load(), 1.0F)) < kLeast) decline();
  }

 private:
  std::atomic<bool> holds_ = true;
  std::atomic<float> least_[2] = {kInfinity, kInfinity};
};

// Some blocks of the resident operand, counted through the batch, by a band of the other, at one depth.
struct Pass {
  Span blocks, band, depth;
  float* waiting_sums;  // [strip][square]

  int64_t strips_per_block() const { return ceil_div(band.count, kSquareSide); }
};

struct SquareJob {
  TiledLines a, b;
  int64_t steps;
  const float* earlier;  // null for zeros
  float* sums;
};

// What the vectors do while the tiles work, a part at a time: store the last square of sums, pack the next strip, and
// bring the one after that to the L2 cache.
struct Chores {
  explicit Chores(const GemmParams& params) : finisher(params) {}

  Finisher finisher;
  Packer packer;
  Lookahead source, result, residual;

  void spread_packing(int64_t steps) { pace_ = ceil_div(kPart * packer.parts_left(), steps + 1); }

  NPU_INLINE void step() {
    source.step();
    result.step();
    if (!finisher.is_done()) {
      finisher.advance();
    } else if (packer.parts_left() > 0) {
      credit_ += pace_;
      if (credit_ < kPart) return;
      packer.advance(std::min(credit_ / kPart, packer.parts_left()));
      credit_ %= kPart;
    }
  }

 private:
  static constexpr int64_t kPart = 256;  // in the units of the two below
  int64_t credit_ = 0, pace_ = 0;
};

template <class Shape, int kPieces>
void multiply_square(SquareJob job, Chores& chores) {
  job.earlier != nullptr ? Shape::read(job.earlier, kSquareSide) : Shape::clear();
  for (; job.steps > 0; --job.steps, job.a.words += kPieces * kTileWords, job.b.words += kPieces * kTileWords) {
    Shape::template add_step<kPieces>(job.a, job.b, [&]() __attribute__((always_inline)) { chores.step(); });
    chores.residual.step();
  }
  chores.finisher.finish();
  Shape::write(job.sums, kSquareSide);
}

struct Product {
  const GemmParams& params;
  Plan plan;
  Operand resident, streamed;
  Verdict verdict{};

  int64_t blocks_per_batch() const { return ceil_div(resident.lines, plan.block_lines); }
};

class Worker {
 public:
  Worker(Product& product, const Pass& pass)
      : product_(product),
        params_(product.params),
        pass_(pass),
        pieces_(pieces_of(params_.a.dtype)),
        steps_(ceil_div(pass.depth.count, kStepDepth)),
        stride_(tiled_stride(pass.depth.count, params_.a.dtype)),
        memory_((4 + (product.resident.packed != nullptr ? 0 : product.plan.block_lines / kSide)) * stride_),
        chores_(params_) {}

  // One strip by its block. So many `more` that follow are likely to be this worker's too.
  void run(int64_t index, int64_t more) {
    const Strip strip = strip_at(index);
    if (index != strip_being_packed_) start_strip(index);
    const TiledLines strip_tiles = finish_packing(product_.streamed, strip.lines, strip_room(index));
    if (strip.block != block_) {
      block_ = strip.block;
      float* room = &memory_[4 * stride_];
      start_packing(product_.resident, strip.batch, strip.block_lines, room);
      block_tiles_ = finish_packing(product_.resident, strip.block_lines, room);
    }
    if (!product_.verdict.holds()) return;
    const int64_t squares = ceil_div(strip.block_lines.count, kSquareSide);
    const int64_t calls = squares * steps_ * products_of(pieces_);
    const int64_t distance = product_.streamed.packed != nullptr ? 1 : 2;
    if (more > 0) start_strip(index + 1);
    chores_.spread_packing(std::max(calls - (finishes() ? squares * Finisher::kMostParts : 0), calls / 4));
    chores_.source = more >= distance ? fetch(strip_at(index + distance), calls) : Lookahead{};
    float* waiting = pass_.waiting_sums + (index * product_.plan.block_lines * kSquareSide);
    for (int64_t line = 0; line < strip.block_lines.count; line += kSquareSide, waiting += kSquareFloats) {
      const Span own{strip.block_lines.first + line, std::min(kSquareSide, strip.block_lines.count - line)};
      const TiledLines tiles = block_tiles_.from(line);
      product_.resident.side == Side::Left ? multiply(strip.batch, own, strip.lines, tiles, strip_tiles, waiting)
                                           : multiply(strip.batch, strip.lines, own, strip_tiles, tiles, waiting);
    }
  }

  void finish() {
    chores_.finisher.finish();
    if (pieces_ > 1 && !chores_.finisher.are_all_finite()) product_.verdict.decline();
  }

 private:
  struct Strip {
    int64_t block, batch;
    Span block_lines, lines;
  };

  Strip strip_at(int64_t index) const {
    const int64_t block = pass_.blocks.first + (index / pass_.strips_per_block());
    const int64_t most = product_.plan.block_lines;
    return {block, block / product_.blocks_per_batch(),
            span_of(product_.resident.lines, block % product_.blocks_per_batch() * most, most),
            span_of(product_.streamed.lines, pass_.band.first + (index % pass_.strips_per_block() * kSquareSide),
                    kSquareSide)};
  }

  bool finishes() const { return pass_.depth.first + pass_.depth.count == params_.k; }

  float* strip_room(int64_t index) const { return &memory_[index % 2 * 2 * stride_]; }

  void start_strip(int64_t index) {
    const Strip strip = strip_at(index);
    start_packing(product_.streamed, strip.batch, strip.lines, strip_room(index));
    strip_being_packed_ = index;
  }

  void start_packing(const Operand& operand, int64_t batch, Span lines, float* room) {
    if (operand.packed != nullptr) return;
    chores_.packer.start(operand.source.from(lines.first, pass_.depth.first, batch), lines.count, pass_.depth.count,
                         operand.side, room, stride_);
  }

  TiledLines finish_packing(const Operand& operand, Span lines, const float* room) {
    if (operand.packed != nullptr) return packed_tiles(operand, lines.first);
    product_.verdict.note_least(operand.side, chores_.packer.finish());
    return {room, stride_};
  }

  TiledLines packed_tiles(const Operand& operand, int64_t line) const {
    return TiledLines{operand.packed + kPackedHeader + tiled_stride(pass_.depth.first, params_.a.dtype),
                      tiled_stride(params_.k, params_.a.dtype)}
        .from(line);
  }

  Lookahead fetch(const Strip& strip, int64_t steps) const {
    const Operand& operand = product_.streamed;
    if (operand.packed == nullptr) {
      return {operand.source.from(strip.lines.first, pass_.depth.first, strip.batch), strip.lines.count,
              pass_.depth.count, steps};
    }
    const TiledLines tiles = packed_tiles(operand, strip.lines.first);
    return {Matrix{tiles.words, DType::Float32, tiles.stride}, ceil_div(strip.lines.count, kSide), stride_, steps};
  }

  void multiply(int64_t batch, Span rows, Span columns, TiledLines a, TiledLines b, float* waiting) {
    if (finishes()) {
      const OutputMatrix out = params_.out.from(rows.first, columns.first, batch);
      const auto like_result = [&](const void* corner, int64_t steps) {
        return Lookahead({corner, out.dtype, out.row_stride, out.column_stride}, rows.count, columns.count, steps);
      };
      chores_.result = like_result(out.data, steps_ * products_of(pieces_));
      const Epilogue* epilogue = params_.epilogue;
      if (epilogue != nullptr && epilogue->residual != nullptr)
        chores_.residual = like_result(epilogue->residual_at(out.data), steps_);
    }
    dispatch_square(rows.count, columns.count, [&]<class Shape>(Shape) {
      const auto kernel = pieces_ == 1   ? multiply_square<Shape, 1>
                          : pieces_ == 2 ? multiply_square<Shape, 2>
                                         : multiply_square<Shape, 3>;
      kernel({a, b, steps_, pass_.depth.first > 0 ? waiting : nullptr, finishes() ? chores_.finisher.sums() : waiting},
             chores_);
    });
    if (finishes()) chores_.finisher.start(batch, rows.first, columns.first, rows.count, columns.count);
  }

  Product& product_;
  const GemmParams& params_;
  const Pass& pass_;
  int pieces_;
  int64_t steps_;
  int64_t stride_;
  Scratch<float> memory_;  // two strips and a block
  int64_t block_ = -1;
  int64_t strip_being_packed_ = -1;
  TiledLines block_tiles_{};
  Chores chores_;
  Tiles tiles_;
};

void run_pass(Product& product, const Pass& pass) {
  const int64_t strips = pass.blocks.count * pass.strips_per_block();
  const int64_t workers = std::min(product.plan.threads, strips);
  WorkRanges ranges(strips, workers);
  parallel_tasks(workers, [&](int64_t own) {
    std::optional<int64_t> strip = ranges.take(own);
    if (!strip) return;
    Worker worker(product, pass);
    for (; strip && product.verdict.holds(); strip = ranges.take(own)) worker.run(*strip, ranges.left_to(own));
    worker.finish();
  });
}

}  // namespace

bool multiply(const GemmParams& params, int64_t threads, PackedOperands packed) {
  const Plan plan = plan_product(params, threads, packed);
  Product product{params,
                  plan,
                  {params.a, params.m, Side::Left, packed.left},
                  {params.b.transposed(), params.n, Side::Right, packed.right}};
  if (plan.resident == Side::Right) std::swap(product.resident, product.streamed);
  for (const Operand& operand : {product.resident, product.streamed}) {
    if (operand.packed != nullptr) product.verdict.note_least(operand.side, *operand.packed);
  }
  const int64_t blocks = params.batch * product.blocks_per_batch();
  const Scratch<float> waiting(
      plan.depth < params.k ? std::min(plan.group_blocks, blocks) * plan.block_lines * plan.band_lines : 0);
  for (int64_t block = 0; block < blocks; block += plan.group_blocks) {
    for (int64_t line = 0; line < product.streamed.lines; line += plan.band_lines) {
      for (int64_t first = 0; first < params.k && product.verdict.holds(); first += plan.depth) {
        run_pass(product,
                 {span_of(blocks, block, plan.group_blocks), span_of(product.streamed.lines, line, plan.band_lines),
                  span_of(params.k, first, plan.depth), waiting.data()});
      }
    }
  }
  return product.verdict.holds();
}

}  // namespace npu::kernels::amx

#endif
