#include "kernels/gemm/panel_product.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/epilogue_stages.h"
#include "kernels/registers.h"

namespace npu::kernels {
namespace {

// What a tile's loop is compiled for. Only packed panels take an epilogue's stages.
template <Word kWordOfForm, class Element, bool kPacked>
struct Form {
  static constexpr Word kWord = kWordOfForm;
  static constexpr bool kIsPacked = kPacked;
  using B = Element;
};

// A tile's sums, and where it reads next.
template <class F, int Rows, int Vectors>
class PanelTile {
 public:
  NPU_INLINE PanelTile(const float* a, int64_t a_stride, const F::B* b, int64_t b_stride) : b_(b), b_stride_(b_stride) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) a_[row] = a + (row * a_stride);
  }

  static constexpr int kUnroll = Rows < 3 ? 2 : F::kIsPacked ? 16 / kTileVectors : 4;
  static constexpr int64_t kBytesOfA = sizeof(float) * Rows * kUnroll;

  // Unless `pace` is zero, moves `ahead` by so many bytes for each kBytesOfA that it reads, and fetches what is there.
  NPU_INLINE void sum(int64_t depth, Lookahead* lookahead, const char*& ahead, int64_t pace) {
    for (; depth >= kUnroll; depth -= kUnroll) {
      if (((depth - kUnroll) & (kLookaheadDepth - kUnroll)) == 0 && lookahead != nullptr) lookahead->step();
      if (F::kIsPacked && pace != 0) {
#pragma GCC unroll 4
        for (int64_t byte = 0; byte < kBytesOfA; byte += 64) __builtin_prefetch(ahead + byte);
        ahead += pace;
      }
      advance<kUnroll>();
    }
    for (; depth > 0; --depth) advance<1>();
    // New values to the compiler, so that one which it spills later is not spilled in these loops.
#pragma GCC unroll 8
    for (auto& row : sums_) {
#pragma GCC unroll 4
      for (Vec& each : row) each = opaque(each);
    }
  }

  // From a matrix whose rows are `stride` apart, which may be zero.
  NPU_INLINE void add(const float* corner, int64_t stride) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows;
         ++row, corner = __builtin_constant_p(stride) ? corner + stride : opaque(corner + stride)) {
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) sums_[row][vector] += load(corner + (vector * kLanes));
    }
  }

  NPU_INLINE void write(float* corner, int64_t stride) const {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row, corner = opaque(corner + stride)) {
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) store(corner + (vector * kLanes), sums_[row][vector]);
    }
  }

  NPU_INLINE void apply(const EpilogueStages& stages, const float* result, int64_t channel) {
    stages.apply(sums_, result, channel);
  }

  // Of a matrix that holds such a tile at `corner`.
  NPU_INLINE static void prefetch(const float* corner, int64_t stride) {
    const float* line = corner + (Vectors * kLanes) - 1;
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row, line = opaque(line + stride)) {
#pragma GCC unroll 4
      for (int64_t back = 0; back < Vectors * kLanes; back += 16) __builtin_prefetch(line - back);
    }
  }

 private:
  template <int Steps>
  NPU_INLINE void advance() {
#pragma GCC unroll 8
    for (int step = 0; step < Steps; ++step) {
      Vec right[Vectors];
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector)
        right[vector] = load(b_ + (F::kIsPacked ? step * kTileColumns : 0) + (vector * kLanes));
      if constexpr (!F::kIsPacked) b_ = opaque(b_ + b_stride_);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Vec left = broadcast_word(a_[row] + step);
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) {
          sums_[row][vector] = multiply_add<F::kWord>(left, right[vector], sums_[row][vector]);
        }
      }
    }
#pragma GCC unroll 8
    for (const float*& row : a_) row = opaque(row + Steps);
    if constexpr (F::kIsPacked) b_ = opaque(b_ + (Steps * kTileColumns));
  }

  Vec sums_[Rows][Vectors] = {};
  const float* a_[Rows];
  const F::B* b_;
  int64_t b_stride_;
};

template <class F, int Rows, int Vectors>
NPU_INLINE void multiply_strip(const PanelProduct& product, const float* a, float* c, int64_t first, int64_t panels,
                               int64_t pace) {
  const auto* ahead = reinterpret_cast<const char*>(a + (Rows * product.a_stride));
  c += first * product.c_panel_stride;
  for (int64_t panel = first; panel < first + panels; ++panel, c += product.c_panel_stride) {
    const int64_t c_stride = product.c_stride;
    if (product.c_is_cold) {
      PanelTile<F, Rows, Vectors>::prefetch(c, c_stride);
      const float* residual = product.stages != nullptr ? product.stages->residual_at(c) : nullptr;
      if (residual != nullptr) PanelTile<F, Rows, Vectors>::prefetch(residual, c_stride);
    }
    PanelTile<F, Rows, Vectors> tile(
        a, product.a_stride, static_cast<const F::B*>(product.b) + (panel * product.b_panel_stride), product.b_stride);
    tile.sum(product.depth, product.lookahead, ahead, pace);
    asm volatile("" ::: "memory");  // what follows is read anew, so that it holds no register meanwhile
    if (product.accumulate) tile.add(c, product.c_stride);
    if (product.bias != nullptr) tile.add(product.bias + (panel * kTileColumns), 0);
    if constexpr (F::kWord == Word::Float && F::kIsPacked) {
      if (product.stages != nullptr) tile.apply(*product.stages, c, product.first_channel + (panel * kTileColumns));
    }
    tile.write(c, product.c_stride);
  }
}

// Tiles in `strips` strips of rows, which start at `a` and `c`, and in `panels` panels from the `first`.
template <class F, int Rows, int Vectors>
void multiply_strips(const PanelProduct& product, const float* a, float* c, int64_t strips, int64_t first,
                     int64_t panels) {
  const bool fetches = product.a_is_cold && first == 0;
  const auto pace = fetches ? ceil_div(PanelTile<F, Rows, Vectors>::kBytesOfA, panels) : 0;
  for (; strips > 0; --strips, a += Rows * product.a_stride, c += Rows * product.c_stride) {
    multiply_strip<F, Rows, Vectors>(product, a, c, first, panels, pace);
  }
}

using StripKernel = void (*)(const PanelProduct&, const float*, float*, int64_t, int64_t, int64_t);

template <class F>
constexpr auto kPanelKernels = []<int... Index>(std::integer_sequence<int, Index...>) {
  return std::array<StripKernel, sizeof...(Index)>{
      &multiply_strips<F, (Index / kTileVectors) + 1, (Index % kTileVectors) + 1>...};
}(std::make_integer_sequence<int, kTileRows * kTileVectors>{});

// A last tile that ends within a vector goes through a buffer.
void multiply_ragged_tile(const PanelProduct& product, StripKernel kernel, int64_t rows, const float* a, float* c) {
  alignas(64) float sums[kTileRows * kTileColumns];
  alignas(64) float bias[kTileColumns];
  const int64_t panel = product.columns / kTileColumns;
  const int64_t width = product.columns % kTileColumns;
  c += panel * product.c_panel_stride;
  PanelProduct tile = product;
  tile.b = advance(product.b, product.b_dtype, panel * product.b_panel_stride);
  tile.c_stride = kTileColumns;
  tile.c_is_cold = false;
  const auto copy_in = [width](const float* source, float* target) {
    for_each_vector(width, [&](int64_t column, auto lanes) { store(target + column, load(source + column, lanes)); });
  };
  if (product.bias != nullptr) {
    copy_in(product.bias + (panel * kTileColumns), bias);
    tile.bias = bias;
  }
  for (int64_t row = 0; row < rows && product.accumulate; ++row) {
    copy_in(c + (row * product.c_stride), sums + (row * kTileColumns));
  }
  kernel(tile, a, sums, 1, 0, 1);
  for (int64_t row = 0; row < rows; ++row, c += product.c_stride) {
    for_each_vector(width, [&](int64_t column, auto lanes) {
      store(c + column, load(sums + (row * kTileColumns) + column), lanes);
    });
  }
}

const StripKernel* kernels_for(const PanelProduct& product, Word word) {
  if constexpr (kMayMultiplyPairs) {
    if (word == Word::BFloat16Pair) return kPanelKernels<Form<Word::BFloat16Pair, float, false>>.data();
  }
  if (product.b_stride == kTileColumns && product.b_dtype == DType::Float32)
    return kPanelKernels<Form<Word::Float, float, true>>.data();
  return dispatch_compute_type(product.b_dtype,
                               []<class B>(B) { return kPanelKernels<Form<Word::Float, B, false>>.data(); });
}

}  // namespace

void multiply_panels(const PanelProduct& product, Word word) {
  const StripKernel* kernels = kernels_for(product, word);
  const int64_t panels = product.columns / kTileColumns;
  const int64_t rest = product.columns % kTileColumns;
  for (int64_t row = 0; row < product.rows;) {
    const int64_t height = next_tile_rows(product.rows - row);
    // A strip's rows of a should meet all the columns while they are in the L1 cache.
    const bool is_one_kernel = rest == 0 || (panels == 0 && rest % kLanes == 0);
    const int64_t strips = is_one_kernel ? std::max<int64_t>((product.rows - row - 4) / kTileRows, 1) : 1;
    const StripKernel* by_width = kernels + ((height - 1) * kTileVectors);
    const float* a = product.a + (row * product.a_stride);
    float* c = product.c + (row * product.c_stride);
    if (panels > 0) by_width[kTileVectors - 1](product, a, c, strips, 0, panels);
    if (rest % kLanes != 0) {
      multiply_ragged_tile(product, by_width[rest / kLanes], height, a, c);
    } else if (rest > 0) {
      by_width[(rest / kLanes) - 1](product, a, c, strips, panels, 1);
    }
    row += strips * height;
  }
}

}  // namespace npu::kernels
