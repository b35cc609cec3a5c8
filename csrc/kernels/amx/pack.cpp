#if defined(__AVX512F__)

#include "kernels/amx/pack.h"

#include <mutex>

#include "kernels/gemm/transpose.h"
#include "kernels/parallel.h"

namespace npu::kernels::amx {
namespace {

// Zeros become NaN on the way, which the instruction passes over.
NPU_INLINE Vec least_of(Vec least, Vec x) {
  constexpr int kSmallerMagnitude = 0b1010;
  return _mm512_range_ps(least, (Vec)((BitsVec)x - 1), kSmallerMagnitude);
}

// Which two values of a step share a word does not matter, as long as a and b agree. Here they are 16 apart.
template <class T>
NPU_INLINE void store_pieces(Vec first, Vec second, float* target, Vec& least) {
  const auto rounded = [](Vec x) { return (Vec)(((BitsVec)x + 0x8000U) & kHighHalf); };
  const auto truncated = [](Vec x) { return (Vec)((BitsVec)x & kHighHalf); };
  const Vec first_top = rounded(first), second_top = rounded(second);
  store(target, high_halves(first_top, second_top));
  const Vec first_rest = first - first_top, second_rest = second - second_top;
  store(target + kTileWords, high_halves(first_rest, second_rest));
  if constexpr (std::is_same_v<T, float>) {
    store(target + (2 * kTileWords),
          high_halves(first_rest - truncated(first_rest), second_rest - truncated(second_rest)));
    least = least_of(least_of(least, first), second);
  }
}

constexpr int64_t kRowsPerPart = 4;

constexpr int64_t parts_per_step(bool is_split, bool turns) {
  return is_split ? (kSide / kRowsPerPart) + (turns ? 2 : 0) : 1;
}

template <bool kTurns>
NPU_INLINE void store_square(float* target, const auto& next_row) {
  Vec square[kSide];
#pragma GCC unroll 16
  for (Vec& row : square) row = next_row();
  if constexpr (kTurns) transpose_square(square);
#pragma GCC unroll 16
  for (int64_t row = 0; row < kSide; ++row) store(target + (row * kSide), square[row]);
}

template <class T, class Source>
NPU_INLINE void split_rows(const Source* source, int64_t stride, int64_t second, int64_t part, float* target,
                           Vec& least) {
  source += part * kRowsPerPart * stride;
  target += part * kRowsPerPart * kSide;
  Vec own = least;
#pragma GCC unroll 4
  for (int64_t row = 0; row < kRowsPerPart; ++row, source += stride) {
    store_pieces<T>(load(source), load(source + second), target + (row * kSide), own);
  }
  least = own;
}

// Copies runs[count][length] to the corner of zeros[most][pitch].
template <class T>
[[gnu::noinline]] void copy_edge(const T* runs, int64_t stride, int64_t step, int64_t count, int64_t length, T* zeros,
                                 int64_t pitch) {
  for (int64_t index = 0; index < kSide * kStepDepth; index += 64 / sizeof(T))
    _mm512_store_si512(zeros + index, __m512i{});
  for (; count > 0; --count, runs += stride, zeros += pitch) {
    if (step != 1) {
      for (int64_t index = 0; index < length; ++index) zeros[index] = runs[index * step];
      continue;
    }
    for (int64_t done = 0, left = length * sizeof(T) / 2; done < left; done += 32) {
      const auto mask = static_cast<__mmask32>((uint64_t{1} << std::min<int64_t>(left - done, 32)) - 1);
      _mm512_mask_storeu_epi16(reinterpret_cast<uint16_t*>(zeros) + done, mask,
                               _mm512_maskz_loadu_epi16(mask, reinterpret_cast<const uint16_t*>(runs) + done));
    }
  }
}

}  // namespace

// Reads in the order of the addresses.
template <class T, bool kAlongDepth, bool kTurns>
void Packer::advance_as(Packer& self, int64_t parts) {
  constexpr bool kIsSplit = !std::is_same_v<T, BFloat16>;
  constexpr int64_t kRuns = kAlongDepth ? kSide : kStepDepth;
  constexpr int64_t kLength = kAlongDepth ? kStepDepth : kSide;
  constexpr int64_t kStepWords = (std::is_same_v<T, float> ? 3 : kIsSplit ? 2 : 1) * kTileWords;
  for (self.parts_left_ -= parts; parts > 0; --parts) {
    if (self.part_ == 0) {
      const Matrix& runs = self.runs_;
      const T* corner =
          static_cast<const T*>(runs.data) + (self.run_ * runs.row_stride) + (self.index_ * runs.column_stride);
      self.from_ = corner;
      self.from_stride_ = runs.row_stride;
      const int64_t count = self.count_ - self.run_, length = self.length_ - self.index_;
      if (count < kRuns || length < kLength || runs.column_stride != 1) [[unlikely]] {
        copy_edge(corner, runs.row_stride, runs.column_stride, std::min(kRuns, count), std::min(kLength, length),
                  reinterpret_cast<T*>(self.edge_), kLength);
        self.from_ = self.edge_;
        self.from_stride_ = kLength;
      }
    }
    const T* from = static_cast<const T*>(self.from_);
    const int64_t stride = self.from_stride_;
    const int64_t second = kSide * (kAlongDepth ? 1 : stride);
    const int64_t part = self.part_++;
    if constexpr (!kIsSplit) {
      store_square<kTurns>(self.to_, [&]() __attribute__((always_inline)) {
        const T* row = std::exchange(from, opaque(from + (kAlongDepth ? stride : 2 * stride)));
        return kAlongDepth ? load_pairs(row, kStepDepth) : high_halves(load(row), load(row + stride));
      });
    } else if constexpr (!kTurns) {
      split_rows<T>(from, stride, second, part, self.to_, self.least_);
    } else if (part < 2) {
      from += part * second;
      store_square<true>(self.turned_ + (part * kTileWords), [&]() __attribute__((always_inline)) {
        return load(std::exchange(from, opaque(from + stride)));
      });
    } else {
      split_rows<T>(self.turned_, kSide, kTileWords, part - 2, self.to_, self.least_);
    }
    if (self.part_ < parts_per_step(kIsSplit, kTurns)) continue;
    self.part_ = 0;
    self.to_ += kAlongDepth ? kStepWords : self.stride_;
    self.index_ += kLength;
    if (self.index_ < self.length_) continue;
    self.index_ = 0;
    self.run_ += kRuns;
    self.to_ = self.target_ += kAlongDepth ? self.stride_ : kStepWords;
  }
}

void Packer::start(const Matrix& source, int64_t lines, int64_t depth, Side side, float* target, int64_t stride) {
  const bool along_depth = source.column_stride == 1 || source.row_stride != 1;
  const bool turns = along_depth == (side == Side::Right);
  advance_ = dispatch_compute_type(source.dtype, [&]<class T>(T) {
    if (along_depth) return turns ? advance_as<T, true, true> : advance_as<T, true, false>;
    return turns ? advance_as<T, false, true> : advance_as<T, false, false>;
  });
  parts_left_ =
      ceil_div(lines, kSide) * ceil_div(depth, kStepDepth) * parts_per_step(pieces_of(source.dtype) > 1, turns);
  runs_ = along_depth ? source : source.transposed();
  count_ = along_depth ? lines : depth;
  length_ = along_depth ? depth : lines;
  to_ = target_ = target;
  stride_ = stride;
  run_ = index_ = part_ = 0;
  least_ = splat(kInfinity);
}

float Packer::finish() {
  advance(parts_left_);
  return reduce_lanes(least_, [](Vec a, Vec b) { return min(a, b); });
}

int64_t packed_floats(int64_t lines, int64_t depth, DType dtype) {
  return kPackedHeader + (ceil_div(lines, kSide) * tiled_stride(depth, dtype));
}

void pack_operand(const Matrix& source, int64_t lines, int64_t depth, Side side, float* target) {
  const int64_t stride = tiled_stride(depth, source.dtype);
  std::mutex mutex;
  *target = kInfinity;
  parallel_for(ceil_div(lines, kSide), grain_for(kSide * depth), [&](int64_t begin, int64_t end) {
    Packer packer;
    packer.start(source.from(begin * kSide, 0), std::min(lines, end * kSide) - (begin * kSide), depth, side,
                 target + kPackedHeader + (begin * stride), stride);
    const float least = packer.finish();
    const std::scoped_lock lock(mutex);
    *target = std::min(*target, least);
  });
}

}  // namespace npu::kernels::amx

#endif
