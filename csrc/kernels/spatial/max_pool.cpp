#include "kernels/spatial/max_pool.h"

#include <cmath>
#include <stdexcept>
#include <string>
#include <utility>

#include "kernels/parallel.h"
#include "kernels/scratch.h"
#include "kernels/simd_bytes.h"
#include "kernels/spatial/stencil.h"

namespace npu::kernels {
namespace {

using spatial::Offsets;
using spatial::OffsetTable;

// Without interleaved channels, the images of the batch take the lanes.
Image lanes_view(const void* data, DType dtype, int64_t channels, Extent size) {
  Image image{const_cast<void*>(data), dtype, channels, 1, size, dense_strides(size)};
  if (channels == 1) {
    image.channels = std::exchange(image.size[0], 1);
    image.channel_stride = image.stride[0];
  }
  for (int64_t& stride : image.stride) stride *= channels;
  return image;
}

int64_t first_inside(int64_t start, int64_t dilation) { return start < 0 ? start + round_up(-start, dilation) : start; }

// For each pixel of the box, {index of its window's corner, index of the first tap inside the image}. The corner may
// be in the padding.
void list_windows(const Sliding& sliding, const Extent& input_size, const spatial::Box& box, OffsetTable& windows) {
  windows.resize(volume(box.size));
  Offsets* window = windows.data();
  const Extent stride = dense_strides(input_size);
  spatial::for_each_index(box.size, [&](const Extent& pixel) {
    *window = {};
#pragma GCC unroll 3
    for (int axis = kDepth; axis <= kWidth; ++axis) {
      const int64_t start = ((box.origin[axis] + pixel[axis]) * sliding.stride[axis]) - sliding.padding[axis];
      window->a += start * stride[axis];
      window->other += first_inside(start, sliding.dilation[axis]) * stride[axis];
    }
    ++window;
  });
}

// `taps` holds {offset in the staged input, index relative to the window's corner}.
template <bool kNaNs>
void pool_lanes(const float* input, std::span<const Offsets> pixels, const Offsets* windows,
                std::span<const Offsets> taps, float* values, float* indices) {
  for (const Offsets pixel : pixels) {
    const Offsets window = *windows++;
    Vec best = splat(-kInfinity);
    BitsVec where = BitsVec{} + static_cast<uint32_t>(window.other - window.a);
    for (const Offsets& tap : taps) {
      const Vec x = load(input + pixel.a + tap.a);
      const BitsVec here = BitsVec{} + static_cast<uint32_t>(tap.other);
      where = x > best ? here : where;
      best = max(x, best);
      if constexpr (kNaNs) {
        where = is_nan(x) ? here : where;
        best = is_nan(x) ? x : best;
      }
    }
    store(values + pixel.other, best);
    store(indices + pixel.other, (Vec)(where + static_cast<uint32_t>(window.a)));
  }
}

// May also say so for opposite infinities, or with the padding, for a sum that overflows.
bool may_hold_nan(const float* input, int64_t pixels, int64_t pitch) {
  Vec sums[2] = {};
  for (int64_t pixel = 0; pixel + 1 < pixels; pixel += 2) {
    sums[0] += load(input + (pixel * pitch));
    sums[1] += load(input + ((pixel + 1) * pitch));
  }
  const float sum = reduce_sum(sums[0] + sums[1] + load(input + ((pixels - 1) * pitch)));
  return std::isnan(sum);
}

// `kVectors` of one output pixel's channels. `taps` are the input's pixels. Without `kNaNs` it is quicker, and returns
// false if there may have been one.
template <int64_t kVectors, bool kNaNs, class T>
bool pool_vectors(const T* input, std::span<const int64_t> taps, int64_t corner, int64_t channels, auto lanes,
                  T* output, int64_t* indices) {
  Vec best[kVectors];
  IntVec where[kVectors];
  Vec sum{};
#pragma GCC unroll 4
  for (int64_t each = 0; each < kVectors; ++each) {
    best[each] = splat(-kInfinity);
    where[each] = IntVec{} + static_cast<int32_t>(corner);
  }
  for (const int64_t tap : taps) {
    Vec tap_sum = splat(-0.0F);
#pragma GCC unroll 4
    for (int64_t each = 0; each < kVectors; ++each) {
      const Vec x = load(input + (tap * channels) + (each * kLanes), lanes);
      const IntVec wins = kNaNs ? (x > best[each]) | is_nan(x) : x > best[each];
      where[each] = wins ? IntVec{} + static_cast<int32_t>(tap) : where[each];
      best[each] = kNaNs ? (wins ? x : best[each]) : max(x, best[each]);
      tap_sum += x;
    }
    sum += tap_sum;
  }
#pragma GCC unroll 4
  for (int64_t each = 0; each < kVectors; ++each) {
    store(output + (each * kLanes), best[each], lanes);
    store_longs(indices + (each * kLanes), where[each], lanes);
  }
  return kNaNs || !std::isnan(reduce_sum(sum));
}

// One output pixel, with the channels in the lanes.
template <class T>
[[gnu::flatten]] void pool_pixel(const T* input, std::span<const int64_t> taps, int64_t corner, int64_t channels,
                                 T* output, int64_t* indices) {
  constexpr int64_t kVectors = 4;
  int64_t done = 0;
  while (done + (kVectors * kLanes) <= channels &&
         pool_vectors<kVectors, false>(input + done, taps, corner, channels, kWholeVector, output + done,
                                       indices + done)) {
    done += kVectors * kLanes;
  }
  if (done == channels) return;
  done = std::clamp<int64_t>(channels - kLanes, 0, done);  // so that the last vector is whole
  for_each_overlapping_vector(channels - done, [=](int64_t at, auto lanes) {
    pool_vectors<1, true>(input + done + at, taps, corner, channels, lanes, output + done + at, indices + done + at);
  });
}

// With no staging, for channels that fill the lanes as they lie, and for inputs too small to repay it.
template <class T>
void pool_in_place(const DensePair& shape, const Sliding& sliding, const T* input, T* output, int64_t* indices,
                   int64_t begin, int64_t end) {
  const Extent stride = dense_strides(shape.input_size);
  const Extent output_stride = dense_strides(shape.output_size);
  const int64_t channels = shape.channels;
  Extent pixel{};
  for (int axis = 0; axis < kAxes; ++axis) pixel[axis] = begin / output_stride[axis] % shape.output_size[axis];
  std::vector<int64_t> taps;
  taps.reserve(volume(sliding.kernel));
  for (int64_t at = begin * channels; at < end * channels; at += channels) {
    Extent first{};
    Extent count{1};
    Extent step{};
    for (int axis = kDepth; axis <= kWidth; ++axis) {
      const int64_t start = (pixel[axis] * sliding.stride[axis]) - sliding.padding[axis];
      const int64_t dilation = sliding.dilation[axis];
      const int64_t stop = std::min(start + (sliding.kernel[axis] * dilation), shape.input_size[axis]);
      first[axis] = first_inside(start, dilation);
      count[axis] = dilation == 1 ? stop - first[axis] : ceil_div(stop - first[axis], dilation);
      step[axis] = dilation * stride[axis];
    }
    const int64_t corner = offset_of(first, stride);
    taps.clear();
    spatial::for_each_index(count, [&](const Extent& tap) { taps.push_back(corner + offset_of(tap, step)); });
    pool_pixel(input + (pixel[0] * stride[0] * channels), taps, corner, channels, output + at, indices + at);
    for (int axis = kWidth; axis >= 0 && ++pixel[axis] == shape.output_size[axis]; --axis) pixel[axis] = 0;
  }
}

// A pixel is `stride` elements from the next in the gradient and the indices, and `pitch` in the sums.
template <class T>
void add_at_indices(const T* gradient, const int64_t* indices, int64_t outputs, int64_t stride, int64_t channels,
                    int64_t pixels, float* sums, int64_t pitch) {
  const auto checked = [pixels](int64_t index) {
    if (index >= 0 && index < pixels) [[likely]] {
      return index;
    }
    throw std::out_of_range("max pooling's index " + std::to_string(index) + " is out of range for an image of " +
                            std::to_string(pixels) + " pixels");
  };
  if (stride == 1) {
    for (int64_t output = 0; output < outputs; ++output) sums[checked(indices[output])] += to_float(gradient[output]);
    return;
  }
  for (int64_t output = 0; output < outputs; ++output, gradient += stride, indices += stride) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      sums[(checked(indices[channel]) * pitch) + channel] += to_float(gradient[channel]);
    }
  }
}

}  // namespace

void max_pool(const DensePair& shape, const Sliding& sliding, const void* input, void* output, int64_t* indices) {
  constexpr int64_t kFewestStagedReads = 256;
  const int64_t pixels = volume(shape.output_size);
  if (shape.channels >= 4 * kLanes || pixels * shape.channels <= kFewestStagedReads / volume(sliding.kernel)) {
    return parallel_for(pixels, grain_for(shape.channels * volume(sliding.kernel)), [&](int64_t begin, int64_t end) {
      dispatch_compute_type(shape.dtype, [&]<class T>(T) {
        pool_in_place(shape, sliding, static_cast<const T*>(input), static_cast<T*>(output), indices, begin, end);
      });
    });
  }
  const Image source = lanes_view(input, shape.dtype, shape.channels, shape.input_size);
  const Image values = lanes_view(output, shape.dtype, shape.channels, shape.output_size);
  const Image places = lanes_view(indices, DType::Int64, shape.channels, shape.output_size);
  const int64_t pitch = spatial::channels_per_pass(source, volume(source.size) + volume(values.size));
  const spatial::Stencil stencil(sliding, false, values.size, {pitch, 2 * pitch, 48 << 10, 32, 1024});

  OffsetTable taps = stencil.phases().front().list_taps(1, {}, {pitch, 0});
  Extent tap_stride = dense_strides(source.size);
  for (int axis = 0; axis < kAxes; ++axis) tap_stride[axis] *= sliding.dilation[axis];
  spatial::for_each_index(sliding.kernel, [&](const Extent& tap) {
    taps[offset_of(tap, dense_strides(sliding.kernel))].other = offset_of(tap, tap_stride);
  });

  // An item is one pass of one box, and a task lists a box's windows once for all its passes.
  const int64_t passes = ceil_div(source.channels, pitch);
  parallel_for(stencil.boxes() * passes, grain_for(stencil.window_pixels() * pitch), [&](int64_t begin, int64_t end) {
    const Scratch<float> staged(stencil.window_pixels() * pitch);
    const Scratch<float> best(2 * stencil.box_pixels() * pitch);
    float* where = &best[stencil.box_pixels() * pitch];
    spatial::PixelTables tables(stencil, pitch, pitch);
    OffsetTable windows;
    for (int64_t item = begin; item < end; ++item) {
      const spatial::Box box = stencil.output_box(item / passes);
      const spatial::Range channels = spatial::piece_of(source.channels, pitch, item % passes);
      if (item == begin || channels.first == 0) list_windows(sliding, source.size, box, windows);
      stencil.gather_input(source, channels, box, -kInfinity, staged.data(), pitch);
      for (int64_t lane = 0; lane < channels.count; lane += kLanes) {
        const auto pool =
            may_hold_nan(&staged[lane], stencil.window_pixels(), pitch) ? pool_lanes<true> : pool_lanes<false>;
        pool(&staged[lane], tables.of(box).front(), windows.data(), taps, &best[lane], where + lane);
      }
      scatter(values, channels, box, best.data(), box.size, pitch, nullptr);
      scatter(places, channels, box, where, box.size, pitch, nullptr);
    }
  });
}

void max_pool_gradient(const DensePair& shape, const void* output_gradient, const int64_t* indices,
                       void* input_gradient) {
  const int64_t pixels = dense_strides(shape.input_size)[0];
  const int64_t outputs = dense_strides(shape.output_size)[0];
  const int64_t stride = shape.channels;
  const int64_t images = shape.input_size[0];
  // Channels are divided only as far as the threads need it, because whole pixels are read and written faster.
  const int64_t width = std::min(stride, round_up(ceil_div(stride, ceil_div(thread_count(), images)), 32));
  const int64_t passes = ceil_div(stride, width);
  const bool in_place = shape.dtype == DType::Float32 && passes == 1;
  parallel_for(images * passes, grain_for(pixels * width), [&](int64_t begin, int64_t end) {
    const Scratch<float> staged(in_place ? 0 : (pixels * width) + kLanes);
    for (int64_t item = begin; item < end; ++item) {
      const spatial::Range channels = spatial::piece_of(stride, width, item % passes);
      const int64_t first = (item / passes * outputs * stride) + channels.first;
      void* target = advance(input_gradient, shape.dtype, (item / passes * pixels * stride) + channels.first);
      float* sums = in_place ? static_cast<float*>(target) : staged.data();
      std::fill_n(sums, pixels * width, 0.0F);
      dispatch_compute_type(shape.dtype, [&]<class T>(T) {
        add_at_indices(static_cast<const T*>(output_gradient) + first, indices + first, outputs, stride, channels.count,
                       pixels, sums, width);
      });
      if (in_place) continue;
      spatial::unstage(passes == 1
                           ? spatial::flat_block(target, shape.dtype, pixels * width)
                           : spatial::Block{target, shape.dtype, 1, 0, 0, pixels, stride, width, channels.count, 1},
                       sums);
    }
  });
}

}  // namespace npu::kernels
