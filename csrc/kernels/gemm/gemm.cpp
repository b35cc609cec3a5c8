// Chooses a strategy for a product and splits it into tasks.

#include "kernels/gemm.h"

#include <utility>

#include "kernels/epilogue.h"
#include "kernels/gemm/strategies.h"
#include "kernels/packed_weight.h"
#include "kernels/parallel.h"

namespace npu::kernels {
namespace {

using Strategy = void (*)(const GemmParams&);

// Multiply-adds that are worth a task of their own.
constexpr int64_t kTaskWork = int64_t{1} << 19;

GemmParams part_of(GemmParams params, int64_t batch, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  params.m = rows;
  params.n = columns;
  params.batch = 1;
  params.a = params.a.from(row, 0, batch);
  params.b = params.b.from(0, column, batch);
  params.out = params.out.from(row, column, batch);
  params.addend = params.addend.from(row, column, batch);
  return params;
}

void multiply_nothing(const GemmParams& params) {
  const float zeros[kTileColumns] = {};
  GemmParams rest = params;
  rest.alpha = 1;
  for (int64_t column = 0; column < params.n; column += kTileColumns) {
    finish_sums(rest, 0, column, params.m, std::min(kTileColumns, params.n - column), zeros, 0);
  }
}

// The stride along a size of one means nothing, so it is set to what the fast paths look for.
template <class Pointer>
void settle_strides(StridedMatrix<Pointer>& matrix, int64_t rows, int64_t columns) {
  if (columns == 1) matrix.column_stride = matrix.row_stride == 1 && rows > 1 ? rows : 1;
  if (rows == 1 && matrix.column_stride != 1) matrix.row_stride = 1;
}

// A half type that the tiles take widened would double in size.
bool is_packable(const GemmParams& params) {
  return params.batch == 1 &&
         (params.b.dtype == DType::Float32 || word_for(params.a.dtype, params.b.dtype) != Word::Float);
}

// May restate the product in an equivalent form. If that turns it, b is no longer what `packed` keeps.
Strategy choose_strategy(GemmParams& params, PackedWeight*& packed) {
  const auto turn = [&] {
    params = transposed(params);
    packed = nullptr;
  };
  if (params.k == 0 || params.alpha == 0) return multiply_nothing;
  fold_batch(params);
  if (params.out.column_stride != 1 && params.out.row_stride == 1 && params.n > 1) turn();
  if (params.n <= kLanes && params.k <= kTinyDepth && params.a.dtype == params.b.dtype &&
      (params.m * params.k <= 64 || params.k <= 4))
    return multiply_tiny;
  // A narrow result would leave most lanes idle.
  if (params.n <= kLanes / 2 && params.n < params.m && (params.k >= 2 * kLanes || params.n == 1)) turn();
  settle_strides(params.a, params.m, params.k);
  settle_strides(params.b, params.k, params.n);
  if (params.n == 1) params.out.column_stride = 1;
  // The strategies for few rows pack all of a at once.
  const bool small_left = params.m * params.k <= (int64_t{1} << 19);
  if (params.b.row_stride == 1 && params.b.column_stride != 1) {
    // As the left operand b needs no transposing, but the rows of a must then fill vectors, and be worth widening b
    // for.
    const bool fills_vectors = round_up(params.m, kLanes) * 5 <= params.m * 6;
    const bool dots_win = params.m < 16 || (params.m < 28 && (!fills_vectors || params.b.dtype == DType::Float16));
    if (small_left && dots_win && params.k >= 2 * kLanes) return multiply_dots;
    // Either way the sums are the same, as long as both left operands have contiguous rows.
    const bool stays_packed = packed != nullptr && params.a.column_stride == 1 && is_packable(params);
    const bool is_low = params.m <= 48 || (kLanes > 8 && params.m <= 128 && fills_vectors);
    if (!stays_packed && is_low && params.k > 2 * params.m && params.n > 2 * params.m) {
      turn();
    }
    return multiply_blocked;
  }
  const bool few_rows = params.m <= 8 || (params.m <= 48 && params.k > 64 && params.n > kTileColumns);
  return params.b.column_stride == 1 && small_left && few_rows ? multiply_streamed : multiply_blocked;
}

// In multiply-adds, counting the reading of the operands and the writing of the result.
int64_t work_of(int64_t m, int64_t n, int64_t k) { return ((m + 8) * (n + 8) * (k + 8)) + 2048; }

struct Piece {
  int64_t rows;
  int64_t columns;
};

// Cuts the result into about `count` pieces, in the way that finishes soonest: each piece packs its own operands.
Piece choose_piece(const GemmParams& params, int64_t count, int64_t threads, bool may_cut_rows, bool is_packed) {
  // What it costs to pack an element, in multiply-adds.
  const int64_t left_cost = params.a.column_stride == 1 ? 8 : 16;
  const int64_t right_cost = is_packed ? 8 : 24;
  Piece best{params.m, params.n};
  int64_t best_time = std::numeric_limits<int64_t>::max();
  for (int64_t down = 1; down <= (may_cut_rows ? count : 1); ++down) {
    const int64_t rows = std::min(params.m, round_up(ceil_div(params.m, down), kTileRows));
    for (const int64_t across :
         {count / down, (count / down) + 1, ceil_div(count / down, 2), ceil_div(count / down, 4), int64_t{1}}) {
      const int64_t columns = std::min(params.n, round_up(ceil_div(params.n, across), kTileColumns));
      const int64_t tasks = params.batch * ceil_div(params.m, rows) * ceil_div(params.n, columns);
      const int64_t each = (rows * columns) + (left_cost * rows) + (right_cost * columns);
      // Threads do not run equally fast, so a part of the last task is spent waiting.
      const int64_t time = ((8 * ceil_div(tasks, threads)) + 1) * each;
      if (time < best_time) {
        best_time = time;
        best = {rows, columns};
      }
    }
  }
  return best;
}

void run_batches(const GemmParams& params, Strategy strategy, int64_t begin, int64_t end) {
  if (strategy == multiply_tiny) {
    GemmParams range = part_of(params, begin, 0, params.m, 0, params.n);
    range.batch = end - begin;
    return multiply_tiny(range);
  }
  for (int64_t batch = begin; batch < end; ++batch) strategy(part_of(params, batch, 0, params.m, 0, params.n));
}

void run_in_parallel(const GemmParams& params, Strategy strategy, const float* panels) {
  const auto run_whole = [&](int64_t begin, int64_t end) {
    panels != nullptr ? multiply_piece({params, panels, params.m > params.n})
                      : run_batches(params, strategy, begin, end);
  };
  const int64_t work = work_of(params.m, params.n, params.k);
  const int64_t threads = work * params.batch < 2 * kTaskWork ? 1 : threads_at_hand();
  if (threads == 1) return run_whole(0, params.batch);
  const int64_t count =
      std::min(work / kTaskWork, ceil_div((strategy == multiply_blocked ? 8 : 4) * threads, params.batch));
  if (count <= 1) return parallel_for(params.batch, ceil_div(kTaskWork, work), run_whole);
  const bool may_cut_rows = strategy == multiply_blocked || strategy == multiply_tiny;
  const Piece piece = choose_piece(params, count, threads, may_cut_rows, panels != nullptr);
  const int64_t down = ceil_div(params.m, piece.rows);
  const int64_t across = ceil_div(params.n, piece.columns);
  // A share of the rows packs its columns of b again, and a share of the columns reads its rows of a again.
  const int64_t row_shares = may_cut_rows ? piece.rows / (panels != nullptr ? 4 * kTileRows : 16 * kTileRows) : 1;
  const int64_t column_shares = piece.columns / std::max<int64_t>(kTileColumns, may_cut_rows ? 16 : 64);
  const int64_t tasks = params.batch * down * across;
  const int64_t shares = std::min(std::max(row_shares, column_shares), work / kTaskWork / (down * across));
  const int64_t words = words_in(params.k, word_for(params.a.dtype, params.b.dtype));
  const auto piece_at = [&](int64_t task, Share share) -> BlockedPiece {
    const int64_t row = task / across % down * piece.rows;
    const int64_t column = task % across * piece.columns;
    const bool by_rows = row_shares > column_shares;
    const auto [top, bottom] = (by_rows ? share : Share{0, 1}).of(row, std::min(row + piece.rows, params.m), kTileRows);
    const auto [left, right] =
        (by_rows ? Share{0, 1} : share).of(column, std::min(column + piece.columns, params.n), kTileColumns);
    if (top == bottom || left == right) return {};
    return {part_of(params, task / (down * across), top, bottom - top, left, right - left),
            panels != nullptr ? panels + (left * words) : nullptr, params.m > params.n};
  };
  parallel_tapered(tasks, shares, [&](int64_t task, Share share) {
    const BlockedPiece own = piece_at(task, share);
    if (own.params.n == 0) return;
    if (strategy != multiply_blocked) return strategy(own.params);
    const auto next = likely_next_task();
    multiply_piece(own, next ? piece_at(next->first, next->second) : BlockedPiece{});
  });
}

// Tiles are fastest on rows of a that are words already. Otherwise each block of columns would convert or gather them
// again, so a wide product does it once, for a band of rows at a time. Zero if that does not pay.
int64_t rows_to_arrange(const GemmParams& params) {
  constexpr int64_t kMostWords = int64_t{1} << 20;
  constexpr int64_t kFewestRows = 192;  // since each band packs all of b
  const Word word = word_for(params.a.dtype, params.b.dtype);
  if (params.batch > 1 || params.n < 256 || params.m < 48 || params.k < 128 || holds_words(params.a, params.k, word) ||
      (word != Word::Float && params.k % 2 != 0)) {
    return 0;
  }
  const int64_t most = kMostWords / words_in(params.k, word);
  return most >= std::min(params.m, kFewestRows) ? even_piece(params.m, most, 48) : 0;
}

void run_in_bands(const GemmParams& params, int64_t band, const float* panels) {
  const Word word = word_for(params.a.dtype, params.b.dtype);
  const int64_t stride = spread_stride(words_in(params.k, word));
  const Scratch<float> left(std::min(band, params.m) * stride);
  for (int64_t first = 0; first < params.m; first += band) {
    GemmParams part = part_of(params, 0, first, std::min(band, params.m - first), 0, params.n);
    constexpr int64_t kUnit = 32;  // whole cache lines, where they run down the columns
    parallel_for(ceil_div(part.m, kUnit), grain_for(kUnit * params.k), [&](int64_t begin, int64_t end) {
      const int64_t rows = std::min(part.m, end * kUnit) - (begin * kUnit);
      // A few of those lines' worth at a time, which stay in the L1 cache until all of each is used.
      const int64_t step = part.a.column_stride == 1 ? params.k : kUnit;
      for (int64_t depth = 0; depth < params.k; depth += step) {
        pack_left(part.a.from(begin * kUnit, depth), rows, std::min(step, params.k - depth), word,
                  &left[(begin * kUnit * stride) + words_in(depth, word)], stride);
      }
    });
    part.a = word == Word::Float ? Matrix{left.data(), DType::Float32, stride}
                                 : Matrix{left.data(), DType::BFloat16, 2 * stride};
    run_in_parallel(part, multiply_blocked, panels);
  }
}

int64_t floats_of_panels(const GemmParams& params) {
  return words_in(params.k, word_for(params.a.dtype, params.b.dtype)) * round_up(params.n, kTileColumns);
}

// Each task reads a part of b that is contiguous.
void pack_whole(const GemmParams& params, float* target) {
  const Word word = word_for(params.a.dtype, params.b.dtype);
  const int64_t words = words_in(params.k, word);
  if (params.b.column_stride == 1) {
    return parallel_for(ceil_div(params.k, 2), grain_for(2 * params.n), [&](int64_t begin, int64_t end) {
      pack_panels(params.b.from(2 * begin, 0), std::min(params.k, 2 * end) - (2 * begin), params.n, word,
                  target + (words_in(2 * begin, word) * kTileColumns), words);
    });
  }
  parallel_for(ceil_div(params.n, kTileColumns), grain_for(words * kTileColumns), [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kTileColumns;
    pack_panels(params.b.from(0, first), params.k, std::min(params.n, end * kTileColumns) - first, word,
                target + (first * words));
  });
}

// Tasks of a tall product share its columns, and each would pack them again.
bool packs_once(const GemmParams& params) {
  return params.batch == 1 && params.m >= 2 * params.n && floats_of_panels(params) <= (int64_t{1} << 18) &&
         work_of(params.m, params.n, params.k) >= 4 * kTaskWork && threads_at_hand() > 1;
}

void run_blocked(const GemmParams& params, PackedWeight* packed) {
  PackedWeight::Floats kept;
  std::optional<Scratch<float>> own;
  if (packed != nullptr && is_packable(params)) {
    kept = packed->get({0, params.k, params.b.row_stride, params.b.column_stride}, floats_of_panels(params),
                       [&](float* target) { pack_whole(params, target); });
  }
  if (!kept && packs_once(params)) pack_whole(params, own.emplace(floats_of_panels(params)).data());
  const float* panels = own ? own->data() : kept.get();
  const int64_t band = rows_to_arrange(params);
  band > 0 ? run_in_bands(params, band, panels) : run_in_parallel(params, multiply_blocked, panels);
}

// A small result of a long sum: tasks take slices of k. The slices depend on the shape alone.
int64_t depth_slices(const GemmParams& params) {
  if (params.batch > 1 || params.alpha == 0 || params.m * params.n > 128 * 128) return 1;
  const int64_t shortest = std::max<int64_t>(512, 4 * std::max(params.m, params.n));
  const int64_t slices = std::min(params.k / shortest, work_of(params.m, params.n, params.k) / kTaskWork);
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::clamp<int64_t>(slices, 1, 32))));
}

void run_in_slices(const GemmParams& params, int64_t slices) {
  const int64_t depth = round_up(ceil_div(params.k, slices), 2);
  const int64_t size = round_up(params.m * params.n, kLanes) + kLanes;  // the epilogue reads whole vectors
  const Scratch<float> sums(slices * size);
  parallel_tasks(slices, [&](int64_t slice) {
    float* partial = &sums[slice * size];
    std::fill(partial + (params.m * params.n), partial + size, 0.0F);
    const int64_t first = slice * depth;
    gemm_serial({params.m, params.n, std::min(depth, params.k - first), 1, params.a.from(0, first),
                 params.b.from(first, 0), OutputMatrix{partial, DType::Float32, params.n}});
  });
  for (int64_t index = 0; index < size; index += kLanes) {
    Vec total{};
    for (int64_t slice = 0; slice < slices; ++slice) total += load(&sums[(slice * size) + index]);
    store(&sums[index], total);
  }
  finish_sums(params, 0, 0, params.m, params.n, sums.data(), params.n);
}

bool is_empty(const GemmParams& params) { return params.m == 0 || params.n == 0 || params.batch == 0; }

}  // namespace

void multiply_packed(const GemmParams& params, const float* panels) {
  run_in_parallel(params, multiply_blocked, panels);
}

void gemm_serial(const GemmParams& params) {
  if (is_empty(params) || multiply_on_tiles(params, nullptr, 1)) return;
  GemmParams restated = params;
  PackedWeight* none = nullptr;
  const Strategy strategy = choose_strategy(restated, none);
  run_batches(restated, strategy, 0, restated.batch);
}

void gemm(const GemmParams& params, PackedWeight* packed) {
  if (is_empty(params)) return;
  const Epilogue* epilogue = params.epilogue;
  GemmParams restated = params;
  restated.epilogue = nullptr;
  if (const int64_t slices = depth_slices(params); slices > 1) {
    run_in_slices(restated, slices);
  } else if (multiply_on_tiles(params, packed, threads_at_hand())) {
    return;
  } else {
    const Strategy strategy = choose_strategy(restated, packed);
    const bool is_blocked = strategy == multiply_blocked;
    if (is_blocked && epilogue != nullptr && has_rows_of(*epilogue, restated)) {
      restated.epilogue = std::exchange(epilogue, nullptr);
    }
    is_blocked ? run_blocked(restated, packed) : run_in_parallel(restated, strategy, nullptr);
  }
  if (epilogue != nullptr) epilogue->apply_to_all(params.batch * params.m * params.n);
}

}  // namespace npu::kernels
