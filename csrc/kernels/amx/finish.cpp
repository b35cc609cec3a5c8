#if defined(__AVX512F__)

#include "kernels/amx/finish.h"

namespace npu::kernels::amx {
namespace {

bool adds(const GemmParams& params) { return params.beta != 0 && params.addend.data != nullptr; }

// Contiguous rows, with at most a bias and a relu.
bool is_plain(const GemmParams& params) {
  const Matrix& addend = params.addend;
  const bool is_bias = addend.row_stride + addend.column_stride == 1 && addend.row_stride * addend.column_stride == 0;
  return params.out.column_stride == 1 && params.activation <= GemmActivation::Relu && (!adds(params) || is_bias);
}

NPU_INLINE __mmask16 still_finite(__mmask16 lanes, Vec low, Vec high) {
  return _mm512_mask_cmp_ps_mask(lanes, low * 0.0F, high * 0.0F, _CMP_ORD_Q);
}

template <class Out>
NPU_INLINE void store_row(Out* target, Vec low, Vec high, __mmask32 mask) {
  if constexpr (std::is_same_v<Out, BFloat16>) {
    _mm512_mask_storeu_epi16(target, mask, (__m512i)round_to_pairs(low, high));
  } else if constexpr (std::is_same_v<Out, Half>) {
    _mm256_mask_storeu_epi16(target, mask, (__m256i)narrow(low, Half{}));
    _mm256_mask_storeu_epi16(target + kSide, mask >> kSide, (__m256i)narrow(high, Half{}));
  } else {
    _mm512_mask_storeu_ps(target, mask, low);
    _mm512_mask_storeu_ps(target + kSide, mask >> kSide, high);
  }
}

}  // namespace

template <class Out>
void Finisher::store_rows(Finisher& self, int64_t most) {
  const int64_t first = self.done_;
  const int64_t end = self.done_ = std::min(self.rows_, first + most);
  const int64_t stride = self.out_.row_stride;
  const int64_t second = self.columns_ > kSide ? kSide : 0;
  const auto mask = static_cast<__mmask32>((uint64_t{1} << self.columns_) - 1);
  const Vec alpha = splat(self.params_.alpha);
  const Vec floor = splat(self.params_.activation == GemmActivation::Relu ? 0.0F : -kInfinity);
  const Vec low_bias = self.bias_[0], high_bias = self.bias_[1];
  Out* target = static_cast<Out*>(self.out_.data) + (first * stride);
  __mmask16 finite = self.finite_;
  for (int64_t row = first; row < end; ++row, target += stride) {
    const Vec low = load(self.sums_ + (row * kSquareSide)), high = load(self.sums_ + (row * kSquareSide) + second);
    if constexpr (!std::is_same_v<Out, BFloat16>) finite = still_finite(finite, low, high);
    const Vec own = splat(self.row_bias_[row]);
    store_row(target, max(floor, (low * alpha) + (low_bias + own)), max(floor, (high * alpha) + (high_bias + own)),
              mask);
  }
  self.finite_ = finite;
  if (self.is_done()) self.apply_epilogue();
}

// Whole squares of a float32 result, whose epilogue begins in the registers.
void Finisher::store_staged_rows(Finisher& self, int64_t most) {
  constexpr int kRows = 4;
  const EpilogueStages& stages = *self.stages_;  // NOLINT(bugprone-unchecked-optional-access)
  const int64_t first = self.done_;
  const int64_t end = std::min(self.rows_, first + most);
  if (self.columns_ < kSquareSide || self.rows_ % kRows != 0) return store_rows<float>(self, most);
  self.done_ = end;
  const int64_t stride = self.out_.row_stride;
  float* const corner = static_cast<float*>(self.out_.data) + (first * stride);
  float* target = corner;
  const Epilogue* rest = stages.rest();
  for (int64_t top = first; top < end; top += kRows, target += kRows * stride) {
    Vec sums[kRows][2];
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      const Vec low = load(self.sums_ + ((top + row) * kSquareSide)),
                high = load(self.sums_ + ((top + row) * kSquareSide) + kSide);
      self.finite_ = still_finite(self.finite_, low, high);
      sums[row][0] = low + self.bias_[0];
      sums[row][1] = high + self.bias_[1];
    }
    stages.apply(sums, target, self.channel_);
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      float* place = rest != nullptr ? self.sums_ + ((top + row) * kSquareSide) : target + (row * stride);
      store_row(place, sums[row][0], sums[row][1], ~0U);
    }
  }
  if (rest == nullptr) return;
  float* values = self.sums_ + (first * kSquareSide);
  rest->activate(values, values, (end - first) * kSquareSide);
  for (int64_t row = 0; row < end - first; ++row, values += kSquareSide) {
    store_row(corner + (row * stride), load(values), load(values + kSide), ~0U);
  }
}

void Finisher::store_any_rows(Finisher& self, int64_t most) {
  const int64_t first = self.done_;
  const int64_t end = self.done_ = std::min(self.rows_, first + most);
  const int64_t second = self.columns_ > kSide ? kSide : 0;
  for (const float* row = self.sums_ + (first * kSquareSide); row != self.sums_ + (end * kSquareSide);
       row += kSquareSide) {
    self.finite_ = still_finite(self.finite_, load(row), load(row + second));
  }
  GemmParams square = self.params_;
  square.out = self.out_;
  square.addend = self.addend_;
  finish_sums(square, first, 0, end - first, self.columns_, self.sums_ + (first * kSquareSide), kSquareSide);
  if (self.is_done()) self.apply_epilogue();
}

// To the whole square, since a call costs as much as a few rows.
void Finisher::apply_epilogue() const {
  if (params_.epilogue != nullptr) params_.epilogue->apply(out_.data, rows_, columns_);
}

Finisher::Finisher(const GemmParams& params) : params_(params), advance_(store_any_rows) {
  // The instruction that rounds to bfloat16 flushes subnormals, which only a product of bfloat16 may.
  if (is_plain(params) && (params.out.dtype != DType::BFloat16 || params.a.dtype == DType::BFloat16)) {
    advance_ = dispatch_compute_type(params.out.dtype, []<class Out>(Out) { return store_rows<Out>; });
    if (params.alpha == 1 && params.activation == GemmActivation::None && params.addend.row_stride == 0) {
      stages_ = EpilogueStages::of(params.epilogue);
      if (stages_) advance_ = store_staged_rows;
    }
  }
}

void Finisher::start(int64_t batch, int64_t row, int64_t column, int64_t rows, int64_t columns) {
  out_ = params_.out.from(row, column, batch);
  addend_ = params_.addend.from(row, column, batch);
  channel_ = column;
  rows_ = rows;
  columns_ = columns;
  done_ = 0;
  if (advance_ == store_any_rows || !adds(params_)) return;
  const bool is_by_column = addend_.row_stride == 0;
  const int64_t count = is_by_column ? columns : rows;
  dispatch_compute_type(addend_.dtype, [&]<class T>(T) {
    for (const int64_t half : {0, 1}) {
      const int64_t lanes = std::clamp<int64_t>(count - (half * kSide), 0, kSide);
      const Vec bias = load(static_cast<const T*>(addend_.data) + (half * kSide), lanes) * params_.beta;
      is_by_column ? void(bias_[half] = bias) : store(row_bias_ + (half * kSide), bias);
    }
  });
}

}  // namespace npu::kernels::amx

#endif
