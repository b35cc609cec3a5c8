#include "kernels/spatial/patches.h"

namespace npu::kernels::spatial {
namespace {

// The outputs along an axis for which a tap falls inside the image.
Range outputs_inside(const Layer& layer, int axis, int64_t tap) {
  const Sliding& sliding = layer.sliding;
  const int64_t shift = sliding.padding[axis] - (tap * sliding.dilation[axis]);
  const auto reaching = [&](int64_t input) {
    return std::min(ceil_div(std::max<int64_t>(input + shift, 0), sliding.stride[axis]), layer.output.size[axis]);
  };
  return {reaching(0), reaching(layer.input.size[axis]) - reaching(0)};
}

int64_t input_index(const Sliding& sliding, int axis, int64_t output, int64_t tap) {
  return (output * sliding.stride[axis]) + (tap * sliding.dilation[axis]) - sliding.padding[axis];
}

#if defined(__AVX512F__)

// kStep is 1, 2, or zero for any step.
template <int kStep, class T>
NPU_INLINE void copy_strided(const T* source, int64_t step, int64_t count, T* target) {
  constexpr int64_t kHalves = sizeof(T) / 2;
  constexpr int64_t kMost = kStep == 2 ? kLanes : 2 * kLanes / kHalves;
  const auto first = [](int64_t elements) { return (uint64_t{1} << (elements * kHalves)) - 1; };
  for (; kStep != 0 && count > 0; count -= kMost, source += kStep * kMost, target += kMost) {
    const int64_t now = std::min(count, kMost);
    const uint64_t read = first((kStep * (now - 1)) + 1);
    __m512i values = _mm512_maskz_loadu_epi16(read, source);
    if constexpr (kStep == 2 && kHalves == 2) {
      values = _mm512_permutex2var_epi32(values, (__m512i)(2 * lane_indices()),
                                         _mm512_maskz_loadu_epi16(read >> 32, source + kLanes));
    } else if constexpr (kStep == 2) {
      values = _mm512_castsi256_si512((__m256i)truncate((BitsVec)values & 0xffffU));
    }
    _mm512_mask_storeu_epi16(target, first(now), values);
  }
  for (int64_t index = 0; kStep == 0 && index < count; ++index) target[index] = source[index * step];
}

#else

// kCount elements that lie kStep apart, without reading past the last.
template <int kCount, int kStep, class T>
NPU_INLINE void copy_few(const T* source, T* target) {
  typedef T Few
      __attribute__((vector_size(kCount * sizeof(T))));  // NOLINT(modernize-use-using): GCC would drop the size
  Few low, high;
  std::memcpy(&low, source, sizeof low);
  if constexpr (kStep == 2) {
    std::memcpy(&high, source + kCount - 1, sizeof high);
    low = [&]<int... Index>(std::integer_sequence<int, Index...>) {
      return __builtin_shufflevector(low, high, ((2 * Index) + (2 * Index < kCount ? 0 : 1))...);
    }(std::make_integer_sequence<int, kCount>{});
  }
  std::memcpy(target, &low, sizeof low);
}

// kStep is 1, 2, or zero for any step.
template <int kStep, class T>
NPU_INLINE void copy_strided(const T* source, int64_t step, int64_t count, T* target) {
  constexpr int kFew = 4;
  if (kStep == 0 || count < kFew) {
#pragma GCC unroll 4
    for (int64_t index = 0; index < count; ++index) target[index] = source[index * step];
  } else {
#pragma GCC unroll 2
    for (int64_t index = 0; index < count - kFew; index += kFew)
      copy_few<kFew, kStep>(source + (index * kStep), target + index);
    copy_few<kFew, kStep>(source + ((count - kFew) * kStep), target + count - kFew);
  }
}

#endif

template <class T, int kStep>
void copy_planar(const Layer& layer, int64_t image, Range channels, Range rows, T* target, int64_t pitch) {
  const Image& input = layer.input;
  const Sliding& sliding = layer.sliding;
  const int64_t width = layer.output.size[kWidth];
  const int64_t step = sliding.stride[kWidth] * input.stride[kWidth];
  const int64_t row_step = sliding.stride[kHeight] * input.stride[kHeight];
  const int64_t taps = layer.filter.taps;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const int64_t down = tap / sliding.kernel[kWidth];
    const int64_t across = tap % sliding.kernel[kWidth];
    const Range columns = outputs_inside(layer, kWidth, across);
    const Range inside = outputs_inside(layer, kHeight, down);
    const int64_t top = std::max(rows.first, inside.first);
    const int64_t bottom = std::min(rows.first + rows.count, inside.first + inside.count);
    if (columns.count == 0 || top >= bottom) continue;
    const Extent corner{image, 0, input_index(sliding, kHeight, top, down),
                        input_index(sliding, kWidth, columns.first, across)};
    for (int64_t channel = channels.first; channel < channels.first + channels.count; ++channel) {
      const T* from =
          static_cast<const T*>(input.data) + offset_of(corner, input.stride) + (channel * input.channel_stride);
      T* to =
          target + ((((channel - channels.first) * taps) + tap) * pitch) + ((top - rows.first) * width) + columns.first;
      for (int64_t row = 0; row < bottom - top; ++row) {
        copy_strided<kStep>(from + (row * row_step), step, columns.count, to + (row * width));
      }
    }
  }
}

// For some columns of one row of the output. Each run of values may spill into the next, which is written later.
template <class T, class Target>
void copy_interleaved(const Layer& layer, int64_t image, int64_t row, Range columns, Target* target, int64_t pitch) {
  const Image& input = layer.input;
  const Sliding& sliding = layer.sliding;
  const int64_t channels = input.channels;
  const int64_t taps = sliding.kernel[kWidth];
  const int64_t step = sliding.stride[kWidth] * input.stride[kWidth];
  const T* const data = static_cast<const T*>(input.data);
  const int64_t last = offset_of({input.size[0] - 1, 0, input.size[kHeight] - 1, input.size[kWidth] - 1}, input.stride);
  const auto copy = [=](int64_t from, int64_t count, Target* to, int64_t pixels) {
    for (; pixels > 0; --pixels, from += step, to += pitch) {
      if (from + count + kLanes <= last) [[likely]] {
        for (int64_t index = 0; index < count; index += kLanes) {
          if constexpr (std::is_same_v<T, Target>) {
            std::memcpy(to + index, data + from + index, kLanes * sizeof(T));
          } else {
            store(to + index, load(data + from + index));
          }
        }
      } else {
        for_each_vector(count, [&](int64_t index, auto lanes) { store(to + index, load(data + from + index, lanes)); });
      }
    }
  };
  const auto clear = [=](int64_t count, Target* to, int64_t pixels) {
    for (; pixels > 0; --pixels, to += pitch) {
      for (int64_t index = 0; index < count; index += kLanes) std::memset(to + index, 0, kLanes * sizeof(Target));
    }
  };
  // Where all the taps across are inside and adjoin, they are one run.
  const Range leftmost = outputs_inside(layer, kWidth, 0);
  const Range rightmost = outputs_inside(layer, kWidth, taps - 1);
  const int64_t end = columns.first + columns.count;
  const bool adjoin = sliding.dilation[kWidth] * input.stride[kWidth] == channels;
  const int64_t inner = adjoin ? std::clamp(leftmost.first, columns.first, end) : end;
  const int64_t inner_end = std::clamp(rightmost.first + rightmost.count, inner, end);
  for (int64_t down = 0; down < sliding.kernel[kHeight]; ++down, target += taps * channels) {
    const int64_t line = input_index(sliding, kHeight, row, down);
    if (line < 0 || line >= input.size[kHeight]) {
      clear(taps * channels, target, columns.count);
      continue;
    }
    const auto source_of = [&](int64_t column) { return offset_of({image, 0, line, column}, input.stride); };
    const auto copy_by_taps = [&](int64_t first, int64_t stop) {
      for (int64_t column = first; column < stop; ++column) {
        for (int64_t across = 0; across < taps; ++across) {
          const int64_t at = input_index(sliding, kWidth, column, across);
          Target* to = target + ((column - columns.first) * pitch) + (across * channels);
          at >= 0 && at < input.size[kWidth] ? copy(source_of(at), channels, to, 1) : clear(channels, to, 1);
        }
      }
    };
    copy_by_taps(columns.first, inner);
    copy(source_of(input_index(sliding, kWidth, inner, 0)), taps * channels, target + ((inner - columns.first) * pitch),
         inner_end - inner);
    copy_by_taps(inner_end, end);
  }
}

bool has_dense_pixels(const Image& image, int64_t step) {
  const Extent dense = dense_strides(image.size);
  for (const int axis : {kHeight, kWidth}) {
    if (image.size[axis] > 1 && image.stride[axis] != dense[axis] * step) return false;
  }
  return true;
}

}  // namespace

void copy_planar_patches(const Layer& layer, int64_t image, Range channels, Range rows, void* target, int64_t pitch) {
  const int64_t step = layer.sliding.stride[kWidth] * layer.input.stride[kWidth];
  const auto copy_as = [&]<class T>(T) {
    const auto copy = step == 1 ? copy_planar<T, 1> : step == 2 ? copy_planar<T, 2> : copy_planar<T, 0>;
    copy(layer, image, channels, rows, static_cast<T*>(target), pitch);
  };
  layer.input.dtype == DType::Float32 ? copy_as(float{}) : copy_as(uint16_t{});
}

void copy_interleaved_patches(const Layer& layer, Range pixels, void* target, DType dtype, int64_t pitch) {
  const int64_t height = layer.output.size[kHeight];
  const int64_t width = layer.output.size[kWidth];
  dispatch_compute_type(layer.input.dtype, [&]<class T>(T) {
    for (int64_t done = 0; done < pixels.count;) {
      const int64_t line = (pixels.first + done) / width, column = (pixels.first + done) % width;
      const Range columns{column, std::min(width - column, pixels.count - done)};
      void* rows = advance(target, dtype, done * pitch);
      dtype == DType::Float32
          ? copy_interleaved<T>(layer, line / height, line % height, columns, static_cast<float*>(rows), pitch)
          : copy_interleaved<T>(layer, line / height, line % height, columns, static_cast<T*>(rows), pitch);
      done += columns.count;
    }
  });
}

bool suits_interleaved_patches(const Layer& layer) {
  const Image& output = layer.output;
  return layer.input.channel_stride == 1 && output.channel_stride == 1 && has_dense_pixels(output, output.channels) &&
         (output.size[0] == 1 || output.stride[0] == dense_strides(output.size)[0] * output.channels);
}

bool suits_planar_patches(const Layer& layer) {
  return has_dense_pixels(layer.output, 1) && depth_of(layer.filter) * layer.output.size[kWidth] <= kSharedPatchFloats;
}

}  // namespace npu::kernels::spatial
