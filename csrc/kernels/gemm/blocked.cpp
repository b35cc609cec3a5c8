#include <unistd.h>

#include <algorithm>

#include "kernels/epilogue_stages.h"
#include "kernels/gemm/panel_product.h"
#include "kernels/gemm/strategies.h"

namespace npu::kernels {
namespace {

// a is walked in groups of rows, each fetched while the one before is multiplied.
constexpr int64_t kGroupRows = 48;

// Rows whose partial sums are kept between blocks of depth. Each such band packs b anew.
constexpr int64_t kBandRows = 1056;

// Results that are worth a call of the epilogue.
constexpr int64_t kEpilogueBatch = 1024;

// The packed block of b takes 3/8 of the L2 cache. The rest is for a, the sums, and another hardware thread.
int64_t block_words() {
  static const int64_t words = [] {
    int64_t bytes = 0;
#if defined(_SC_LEVEL2_CACHE_SIZE)
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return std::clamp<int64_t>(bytes, 512 << 10, 2 << 20) * 3 / 8 / 4;
  }();
  return words;
}

bool adds_nothing(const GemmParams& params) { return params.beta == 0 || params.addend.data == nullptr; }

// Whether the sums, perhaps with a bias, are the result, so that tiles can keep them in the output.
bool sums_are_result(const GemmParams& params, Word word) {
  const Matrix& addend = params.addend;
  const bool adds_bias = word == Word::Float && params.beta == 1 && addend.dtype == DType::Float32 &&
                         addend.row_stride == 0 && addend.column_stride == 1 && addend.data != params.out.data;
  return params.out.dtype == DType::Float32 && params.out.column_stride == 1 && params.alpha == 1 &&
         params.activation == GemmActivation::None && (adds_nothing(params) || adds_bias);
}

// Rows of a that are transposed on the way are packed a group at a time, and must not crowd the cache.
int64_t deepest_block(const GemmParams& params) { return params.a.column_stride == 1 ? 1024 : 256; }

// At most `most` of the `remaining` rows, leaving no very low tile behind.
constexpr int64_t next_rows(int64_t remaining, int64_t most) {
  return remaining <= most ? remaining : most - kTileRows + next_tile_rows(remaining - most + kTileRows);
}

class BlockedProduct {
 public:
  BlockedProduct(const BlockedPiece& piece, const BlockedPiece& next)
      : params_(piece.params),
        panels_(piece.panels),
        is_of_tall_(piece.is_of_tall),
        next_(next),
        word_(word_for(params_.a.dtype, params_.b.dtype)),
        words_(even_piece(words_in(params_.k, word_), deepest_block(params_), kLanes)),
        depth_(word_ == Word::Float ? words_ : 2 * words_),
        columns_(block_columns(params_.n)),
        left_in_place_(holds_words(params_.a, params_.k, word_)),
        right_in_place_(reads_right_in_place()),
        sums_in_place_(sums_are_result(params_, word_)),
        keeps_sums_(!sums_in_place_ && depth_ < params_.k),
        band_(keeps_sums_ ? even_piece(params_.m, kBandRows, kGroupRows) : params_.m),
        stages_(choose_stages()),
        epilogue_(stages_ ? stages_->rest() : params_.epilogue),
        step_rows_(choose_step()) {}

  void run() {
    const int64_t right_size = panels_ != nullptr || right_in_place_ ? 0 : words_ * columns_;
    const int64_t left_size = left_in_place_ ? 0 : std::min(params_.m, step_rows_) * spread_stride(words_);
    const int64_t sums_rows = keeps_sums_ ? band_ : std::min(params_.m, step_rows_);
    Workspace workspace(right_size + left_size + (sums_in_place_ ? 0 : sums_rows * columns_));
    right_ = workspace.data();
    left_ = right_ + right_size;
    sums_ = left_ + left_size;
    for (int64_t column = 0; column < params_.n; column += columns_) {
      for (int64_t row = 0; row < params_.m; row += band_) {
        for (int64_t first = 0; first < params_.k; first += depth_) {
          multiply_block({row, std::min(band_, params_.m - row), column, std::min(columns_, params_.n - column), first,
                          std::min(depth_, params_.k - first)});
        }
      }
    }
  }

 private:
  struct Block {
    int64_t row, rows, column, columns, first, depth;
  };

  int64_t block_columns(int64_t columns) const {
    return even_piece(columns, block_words() / words_ / kTileColumns * kTileColumns, kTileColumns);
  }

  // A b that is small enough for the L1 cache as it lies, and is not used often enough to repay a copy.
  bool reads_right_in_place() const {
    const Matrix& b = params_.b;
    return panels_ == nullptr && word_ == Word::Float && params_.epilogue == nullptr && b.column_stride == 1 &&
           params_.n % kLanes == 0 && params_.m <= 64 && params_.k * b.row_stride * size_of(b.dtype) <= (16 << 10);
  }

  std::optional<EpilogueStages> choose_stages() const {
    const bool fit = sums_in_place_ && word_ == Word::Float && params_.n % kLanes == 0;
    return fit ? EpilogueStages::of(params_.epilogue) : std::nullopt;
  }

  // The rows that are packed, multiplied and finished at a time: few enough to stay in the L1 cache from one to the
  // next, unless they are transposed on the way in or out.
  int64_t choose_step() const {
    if (params_.a.column_stride != 1 || params_.out.column_stride != 1) return kGroupRows;
    if (left_in_place_ && sums_in_place_ && epilogue_ == nullptr) return kGroupRows;
    const int64_t floats = columns_ + (left_in_place_ ? 0 : words_);
    return std::min(round_up(ceil_div(kEpilogueBatch, floats), kTileRows), kGroupRows);
  }

  void multiply_block(const Block& block) {
    if (panels_ == nullptr && !right_in_place_)
      pack_panels(params_.b.from(block.first, block.column), block.depth, block.columns, word_, right_);
    const int64_t words = words_in(block.depth, word_);
    const bool looks_ahead = words >= 2 * kLookaheadDepth;
    // Fetching long rows by hand costs more than the hardware's prefetcher misses.
    const bool fetches_rows =
        params_.a.column_stride != 1 || (is_of_tall_ && block.column == 0 && (words <= 512 || params_.n <= 48));
    const int64_t group = even_piece(block.rows, kGroupRows, kTileRows);
    Lookahead next_block;
    bool fetches_block = false;
    for (int64_t row = 0, rows = 0; row < block.rows; row += rows) {
      rows = next_rows(block.rows - row, group);
      const int64_t later_rows = block.rows - row - rows;
      // The last rows fetch the next block of b, and the others the next group of a.
      Lookahead next_group;
      if (looks_ahead && !fetches_block && later_rows <= (fetches_rows ? 0 : 2 * kGroupRows)) {
        next_block = block_after(block, lookahead_steps(block.rows - row, block.columns, words));
        fetches_block = true;
      } else if (looks_ahead && !fetches_block && fetches_rows) {
        next_group = {params_.a.from(block.row + row + rows, block.first), std::min(group, later_rows), block.depth,
                      lookahead_steps(rows, block.columns, words)};
      }
      Lookahead* lookahead = fetches_block ? &next_block : &next_group;
      for (int64_t done = 0, height = 0; done < rows; done += height) {
        height = next_rows(rows - done, step_rows_);
        multiply_rows({block.row + row + done, height, block.column, block.columns, block.first, block.depth},
                      sums_ + (keeps_sums_ ? (row + done) * columns_ : 0), looks_ahead ? lookahead : nullptr);
      }
    }
  }

  Lookahead block_after(const Block& block, int64_t steps) const {
    const BlockedPiece own{params_, panels_};
    const int64_t first = block.first + block.depth;
    const int64_t column = block.column + block.columns;
    if (first < params_.k) return fetch(own, first, block.column, block.columns, steps);
    if (column < params_.n) return fetch(own, 0, column, std::min(columns_, params_.n - column), steps);
    if (next_.params.n == 0) return {};
    if (next_.params.b.data == params_.b.data && next_.panels == panels_) {
      return {next_.params.a, std::min(next_.params.m, kGroupRows), std::min(depth_, params_.k), steps};
    }
    return fetch(next_, 0, 0, std::min(block_columns(next_.params.n), next_.params.n), steps);
  }

  Lookahead fetch(const BlockedPiece& piece, int64_t first, int64_t column, int64_t columns, int64_t steps) const {
    const int64_t depth = std::min(depth_, params_.k - first);
    if (piece.panels == nullptr) return {piece.params.b.from(first, column), depth, columns, steps};
    return {Matrix{panel_at(piece.panels, first, column), DType::Float32, words_in(params_.k, word_) * kTileColumns},
            ceil_div(columns, kTileColumns), words_in(depth, word_) * kTileColumns, steps};
  }

  const float* panel_at(const float* panels, int64_t first, int64_t column) const {
    return panels + (column * words_in(params_.k, word_)) + (words_in(first, word_) * kTileColumns);
  }

  void multiply_rows(const Block& part, float* sums, Lookahead* lookahead) {
    const Matrix a = params_.a.from(part.row, part.first);
    const OutputMatrix out = params_.out.from(part.row, part.column);
    const bool is_last = part.first + part.depth == params_.k;
    const int64_t words = words_in(part.depth, word_);
    PanelProduct product{.rows = part.rows,
                         .columns = round_up(part.columns, kLanes),
                         .depth = words,
                         .a = left_,
                         .a_stride = spread_stride(words_),
                         .b = panels_ != nullptr ? panel_at(panels_, part.first, part.column) : right_,
                         .b_panel_stride = (panels_ != nullptr ? words_in(params_.k, word_) : words) * kTileColumns,
                         .c = sums,
                         .c_stride = columns_,
                         .accumulate = part.first > 0,
                         .c_is_cold = sums_in_place_ || keeps_sums_,
                         .lookahead = lookahead};
    if (left_in_place_) {
      product.a = static_cast<const float*>(a.data);
      product.a_stride = word_ == Word::Float ? a.row_stride : a.row_stride / 2;
    } else {
      pack_left(a, part.rows, part.depth, word_, left_, product.a_stride);
    }
    if (right_in_place_) {
      product.b = params_.b.from(part.first, part.column).data;
      product.b_panel_stride = kTileColumns;
      product.b_stride = params_.b.row_stride;
      product.b_dtype = params_.b.dtype;
    }
    if (sums_in_place_) {
      product.columns = part.columns;
      product.c = static_cast<float*>(out.data);
      product.c_stride = out.row_stride;
      if (is_last && stages_) {
        product.stages = &*stages_;
        product.first_channel = (product.c - static_cast<float*>(params_.epilogue->result)) % out.row_stride;
      }
      if (is_last && !adds_nothing(params_))
        product.bias = static_cast<const float*>(params_.addend.data) + part.column;
    } else if (is_last && out.column_stride == 1) {
      prefetch_rows(out.data, part);
    }
    const Epilogue* epilogue = is_last ? epilogue_ : nullptr;
    if (epilogue != nullptr && epilogue->residual != nullptr) prefetch_rows(epilogue->residual_at(out.data), part);
    multiply_panels(product, word_);
    if (is_last && !sums_in_place_)
      finish_sums(params_, part.row, part.column, part.rows, part.columns, sums, columns_);
    if (epilogue != nullptr) epilogue->apply(out.data, part.rows, part.columns);
  }

  // Of something laid out as the result.
  NPU_INLINE void prefetch_rows(const void* corner, const Block& part) const {
    const int64_t size = size_of(params_.out.dtype);
    const auto* line = static_cast<const char*>(corner);
    for (int64_t row = 0; row < part.rows; ++row, line += params_.out.row_stride * size) {
      for (int64_t byte = 0; byte < part.columns * size; byte += 64) __builtin_prefetch(line + byte, 0, 2);
    }
  }

  const GemmParams& params_;
  const float* panels_;
  bool is_of_tall_;
  const BlockedPiece& next_;
  Word word_;
  int64_t words_;
  int64_t depth_;
  int64_t columns_;
  bool left_in_place_;
  bool right_in_place_;
  bool sums_in_place_;
  bool keeps_sums_;
  int64_t band_;
  std::optional<EpilogueStages> stages_;
  const Epilogue* epilogue_;  // what is applied after those
  int64_t step_rows_;
  float* right_ = nullptr;
  float* left_ = nullptr;
  float* sums_ = nullptr;
};

}  // namespace

void multiply_blocked(const GemmParams& params) { multiply_piece({params}); }

void multiply_piece(const BlockedPiece& piece, const BlockedPiece& next) { BlockedProduct(piece, next).run(); }

}  // namespace npu::kernels
