// Depthwise convolution with the common kernels and strides. A strip of outputs stays in registers beside one line of
// the kernel, so that each input is loaded once for the line. If the channels are last they take the lanes, and strips
// run along rows. In planes, columns take the lanes, and strips run down.

#include <span>

#include "kernels/epilogue_stages.h"
#include "kernels/gemm/transpose.h"
#include "kernels/registers.h"
#include "kernels/spatial/conv_layer.h"

namespace npu::kernels::spatial {
namespace {

constexpr int kStrip = 8;

// The part of `count` inputs from `first` on that lies in [0, size), counted from `first`.
Range part_inside(int64_t first, int64_t count, int64_t size) {
  const int64_t skipped = std::clamp<int64_t>(-first, 0, count);
  return {skipped, std::clamp(size - first, skipped, count) - skipped};
}

uint32_t bits_of(Range range) { return ((1U << range.count) - 1) << range.first; }

template <int kTaps, int kStride>
struct StripSums {
  Vec sums[kStrip][1] = {};

  // The strip's inputs are `step` apart, and those without their bit in `present` are padding.
  template <class T>
  NPU_INLINE void add_line(const T* input, int64_t step, uint32_t present, const auto& weight_at) {
    Vec weights[kTaps];
#pragma GCC unroll 8
    for (int tap = 0; tap < kTaps; ++tap) weights[tap] = weight_at(tap);
    asm volatile("" : "+r"(present));  // or else each bit would be tested ahead, and take a register
#pragma GCC unroll 24
    for (int index = 0; index < ((kStrip - 1) * kStride) + kTaps; ++index, input = opaque(input + step)) {
      if ((present & (1U << index)) == 0) [[unlikely]]
        continue;
      const Vec x = load(input);
#pragma GCC unroll 8
      for (int tap = 0; tap < kTaps; ++tap) {
        const int output = (index - tap) / kStride;
        if (index >= tap && (index - tap) % kStride == 0 && output < kStrip) {
          sums[output][0] = add_product(sums[output][0], x, weights[tap]);
        }
      }
    }
  }

  NPU_INLINE void add(Vec bias) {
#pragma GCC unroll 8
    for (auto& sum : sums) sum[0] += bias;
  }

  template <class T>
  NPU_INLINE void write(T* output, int64_t step, int64_t count) const {
#pragma GCC unroll 8
    for (int index = 0; index < kStrip; ++index, output = opaque(output + step)) {
      if (index < count) store(output, sums[index][0]);
    }
  }
};

// Steps count elements.
struct Strip {
  const void* input;  // where the first output's first tap would be, on the first line that is inside
  int64_t input_step;
  uint32_t present;
  int64_t lines;
  const float* weights;
  int64_t weight_step, weight_line;
  void* output;
  int64_t output_step, outputs;
  int64_t lanes;  // channels or columns, in all
};

template <class T, int kTaps, int kStride>
struct AlongRow {
  [[gnu::flatten]] static void run(const Strip& strip, int64_t input_line, const float* bias,
                                   const EpilogueStages* stages, int64_t first_channel) {
    for (int64_t start = 0; start < strip.lanes; start += kLanes) {
      const int64_t channel = std::min(start, strip.lanes - kLanes);  // the last vector overlaps
      StripSums<kTaps, kStride> sums;
      const T* input = static_cast<const T*>(strip.input) + channel;
      const float* weights = strip.weights + channel;
      for (int64_t line = strip.lines; line > 0; --line, input += input_line, weights += strip.weight_line) {
        sums.add_line(input, strip.input_step, strip.present,
                      [&](int tap) { return load(weights + (tap * strip.weight_step)); });
      }
      T* output = static_cast<T*>(strip.output) + channel;
      if (bias != nullptr) sums.add(load(bias + first_channel + channel));
      if constexpr (std::is_same_v<T, float>) {
        if (stages != nullptr) stages->apply(sums.sums, output, first_channel + channel, strip.outputs);
      }
      sums.write(output, strip.output_step, strip.outputs);
    }
  }
};

// The input is float32, with each row's columns sorted by their remainder from the stride, `phase_step` apart.
template <class T, int kTaps, int kStride>
struct DownColumns {
  [[gnu::flatten]] static void run(const Strip& strip, int64_t phase_step, float bias) {
    for (int64_t start = 0; start < strip.lanes; start += kLanes) {
      const int64_t column = std::max<int64_t>(std::min(start, strip.lanes - kLanes), 0);
      StripSums<kTaps, kStride> sums;
      const float* weights = strip.weights;
      for (int64_t line = 0; line < strip.lines; ++line, weights += strip.weight_line) {
        sums.add_line(
            static_cast<const float*>(strip.input) + column + (line % kStride * phase_step) + (line / kStride),
            strip.input_step, strip.present, [&](int tap) { return splat(weights[tap * strip.weight_step]); });
      }
      sums.add(splat(bias));
      sums.write(static_cast<T*>(strip.output) + column, strip.output_step, strip.outputs);
    }
  }
};

template <template <class, int, int> class Kernel>
auto kernel_for(DType dtype, int64_t taps, int64_t stride) {
  return dispatch_compute_type(dtype, [&]<class T>(T) {
    constexpr std::array kKernels{&Kernel<T, 3, 1>::run, &Kernel<T, 3, 2>::run, &Kernel<T, 5, 1>::run,
                                  &Kernel<T, 5, 2>::run, &Kernel<T, 7, 1>::run};
    return kKernels[taps - 3 + stride - 1];
  });
}

bool has_kernel(int64_t taps, int64_t stride) {
  return ((taps == 3 || taps == 5) && stride <= 2) || (taps == 7 && stride == 1);
}

// A transposed layer of stride 1 is a plain one with the taps reversed, and this padding.
Sliding forward_sliding(const Layer& layer) {
  Sliding sliding = layer.sliding;
  for (int axis = 0; layer.transposed && axis < kAxes; ++axis) {
    sliding.padding[axis] = sliding.kernel[axis] - 1 - sliding.padding[axis];
  }
  return sliding;
}

int64_t tasks_worth_starting(const Layer& layer) {
  return layer.positions() * ceil_div(layer.filter.groups, kLanes) * (layer.filter.taps + 8) / kTaskCost;
}

class InterleavedDepthwise {
 public:
  InterleavedDepthwise(const Layer& layer, const Sliding& sliding)
      : layer_(layer),
        sliding_(sliding),
        pitch_(round_up(layer.filter.groups, kLanes)),
        staged_(layer, {kDepthwiseLayout}, layer.filter.taps * pitch_, [&](float* target) {
          const Filter& filter = layer.filter;
          stage({filter.data, filter.dtype, 1, 0, filter.taps * pitch_, filter.taps, filter.tap_stride, pitch_,
                 filter.groups, filter.group_stride},
                target);
        }) {}

  void run() const {
    const int64_t channels = layer_.filter.groups;
    const int64_t height = layer_.output.size[kHeight];
    const int64_t size = size_of(layer_.input.dtype);
    // Pixels so far apart fall into a few of the L1 cache's sets, which a large kernel overflows.
    if (layer_.filter.taps >= 25 && layer_.input.stride[kWidth] * size % 512 == 0 &&
        channels * size % kSliceBytes == 0) {
      return run_in_slices();
    }
    share_items(layer_.output.size[0] * height, tasks_worth_starting(layer_), [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const Image& input = layer_.input;
        convolve_row(input, (item / height * input.stride[0]), item / height, item % height, {0, channels});
      }
    });
  }

 private:
  static constexpr int64_t kSliceBytes = 128;

  // From dense copies of a few channels.
  void run_in_slices() const {
    const Image& input = layer_.input;
    const int64_t slice = kSliceBytes / size_of(input.dtype);
    const int64_t slices = layer_.filter.groups / slice;
    const int64_t height = layer_.output.size[kHeight];
    const int64_t band = even_piece(height, 32, 1);
    const int64_t bands = ceil_div(height, band);
    const auto inputs_of = [&](int64_t rows) {
      return ((rows - 1) * sliding_.stride[kHeight]) + sliding_.kernel[kHeight];
    };
    share_items(input.size[0] * bands * slices, tasks_worth_starting(layer_), [&](int64_t begin, int64_t end) {
      const Scratch<char> copy(inputs_of(band) * input.size[kWidth] * kSliceBytes);
      const Image dense{copy.data(), input.dtype, slice, 1, input.size, {0, 0, input.size[kWidth] * slice, slice}};
      for (int64_t item = begin; item < end; ++item) {
        const int64_t image = item / slices / bands;
        const Range rows = piece_of(height, band, item / slices % bands);
        const Range channels{item % slices * slice, slice};
        const int64_t top = (rows.first * sliding_.stride[kHeight]) - sliding_.padding[kHeight];
        const Range inside = part_inside(top, inputs_of(rows.count), input.size[kHeight]);
        char* target = copy.data();
        for (int64_t row = top + inside.first; row < top + inside.first + inside.count; ++row) {
          const void* source =
              advance(input.data, input.dtype, offset_of({image, 0, row, 0}, input.stride) + channels.first);
          const int64_t step = input.stride[kWidth] * size_of(input.dtype);
          for (int64_t column = 0; column < input.size[kWidth]; ++column, target += kSliceBytes) {
            std::memcpy(target, static_cast<const char*>(source) + (column * step), kSliceBytes);
          }
        }
        for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
          convolve_row(dense, -(top + inside.first) * dense.stride[kHeight], image, row, channels);
        }
      }
    });
  }

  // `origin` is the offset in `input` of the first of these channels at the image's corner.
  void convolve_row(const Image& input, int64_t origin, int64_t image, int64_t row, Range channels) const {
    const Image& output = layer_.output;
    const int64_t taps = sliding_.kernel[kWidth];
    const int64_t stride = sliding_.stride[kWidth];
    const int64_t width = output.size[kWidth];
    const int64_t top = (row * sliding_.stride[kHeight]) - sliding_.padding[kHeight];
    const Range lines = part_inside(top, sliding_.kernel[kHeight], input.size[kHeight]);
    const int64_t weight_step = layer_.transposed ? -pitch_ : pitch_;
    const float* weights =
        staged_.data() + (layer_.transposed ? (layer_.filter.taps - 1) * pitch_ : 0) + channels.first;
    void* first = advance(output.data, output.dtype, offset_of({image, 0, row, 0}, output.stride) + channels.first);
    for (int64_t column = 0; column < width; column += length_) {
      const int64_t left = (column * stride) - sliding_.padding[kWidth];
      kernel_(
          {.input = advance(input.data, input.dtype, origin + offset_of({0, 0, top + lines.first, left}, input.stride)),
           .input_step = input.stride[kWidth],
           .present = bits_of(part_inside(left, ((length_ - 1) * stride) + taps, input.size[kWidth])),
           .lines = lines.count,
           .weights = weights + (lines.first * taps * weight_step),
           .weight_step = weight_step,
           .weight_line = taps * weight_step,
           .output = advance(first, output.dtype, column * output.stride[kWidth]),
           .output_step = output.stride[kWidth],
           .outputs = std::min(length_, width - column),
           .lanes = channels.count},
          input.stride[kHeight], layer_.bias, stages_ ? &*stages_ : nullptr, channels.first);
    }
    if (const Epilogue* rest = stages_ ? stages_->rest() : layer_.epilogue) rest->apply(first, width, channels.count);
  }

  const Layer& layer_;
  const Sliding& sliding_;
  int64_t pitch_;
  StagedFilter staged_;  // [tap][pitch]
  std::optional<EpilogueStages> stages_ = EpilogueStages::of(layer_.epilogue);
  int64_t length_ = even_piece(layer_.output.size[kWidth], kStrip, 1);
  void (*kernel_)(const Strip&, int64_t, const float*, const EpilogueStages*,
                  int64_t) = kernel_for<AlongRow>(layer_.filter.dtype, sliding_.kernel[kWidth],
                                                  sliding_.stride[kWidth]);
};

class PlanarDepthwise {
 public:
  PlanarDepthwise(const Layer& layer, const Sliding& sliding)
      : layer_(layer),
        sliding_(sliding),
        stride_(sliding.stride[kHeight]),
        height_(layer.output.size[kHeight]),
        width_(layer.output.size[kWidth]),
        band_(even_piece(height_, kBandStrips * kStrip, 1)),
        margin_(ceil_div(sliding.padding[kWidth], stride_)),
        phase_step_(round_up(std::max(std::max(width_, kLanes) + ((sliding.kernel[kWidth] - 1) / stride_),
                                      round_up(ceil_div(layer.input.size[kWidth], stride_), kLanes) + margin_),
                             kLanes)),
        pitch_(stride_ * phase_step_) {}

  void run() const {
    const int64_t bands = ceil_div(height_, band_);
    const int64_t channels = layer_.filter.groups;
    // Small planes go several at a time, also since a load that spans two recent stores stalls.
    const int64_t batch = even_piece(channels, 4096 / plane_floats_, 1);
    const int64_t batches = ceil_div(channels, batch);
    const FloatParameter weights({layer_.filter.data, layer_.filter.dtype}, channels * layer_.filter.taps, 0);
    share_items(layer_.output.size[0] * batches * bands, tasks_worth_starting(layer_), [&](int64_t begin, int64_t end) {
      const Scratch<float> padded(batch * plane_floats_);
      const Scratch<float> narrow((batch * band_ * kLanes) + kLanes);
      std::fill_n(padded.data(), batch * plane_floats_, 0.0F);
      for (int64_t item = begin; item < end; ++item) {
        convolve(item / bands / batches, piece_of(channels, batch, item / bands % batches),
                 piece_of(height_, band_, item % bands), weights.data(), padded.data(), narrow.data());
      }
    });
  }

 private:
  static constexpr int64_t kBandStrips = 4;

  int64_t inputs_of(int64_t rows) const { return ((rows - 1) * stride_) + sliding_.kernel[kHeight]; }

  // Writes only zeros to the padding.
  template <class T>
  [[gnu::flatten]] void copy_rows(const T* source, int64_t rows, float* target) const {
    const int64_t width = layer_.input.size[kWidth];
    const int64_t step = layer_.input.stride[kHeight];
    const int64_t pitch = pitch_;
    const int64_t padding = sliding_.padding[kWidth];
    if (stride_ == 1) {
      for (target += padding; rows > 0; --rows, source += step, target += pitch) {
        for_each_overlapping_vector(
            width, [&](int64_t column, auto lanes) { store(target + column, load(source + column, lanes)); });
      }
      return;
    }
    float* even = target + (padding % 2 * phase_step_) + (padding / 2);
    float* odd = target + ((padding + 1) % 2 * phase_step_) + ((padding + 1) / 2);
    for (; rows > 0; --rows, source += step, even += pitch, odd += pitch) {
      const auto split = [&](int64_t column, Vec low, Vec high) {
        store(even + (column / 2), even_lanes(low, high));
        store(odd + (column / 2), odd_lanes(low, high));
      };
      int64_t column = 0;
      for (; column + (2 * kLanes) <= width; column += 2 * kLanes)
        split(column, load(source + column), load(source + column + kLanes));
      if (const int64_t rest = width - column; rest > 0 && column > 0 && rest % 2 == 0) {
        split(width - (2 * kLanes), load(source + width - (2 * kLanes)), load(source + width - kLanes));
      } else if (rest > 0) {
        split(column, load(source + column, std::min(rest, kLanes)),
              rest > kLanes ? load(source + column + kLanes, rest - kLanes) : Vec{});
      }
    }
  }

  void convolve(int64_t image, Range channels, Range rows, const float* weights, float* padded, void* narrow) const {
    const Image& input = layer_.input;
    const Image& output = layer_.output;
    const int64_t top = (rows.first * stride_) - sliding_.padding[kHeight];
    const Range inside = part_inside(top, inputs_of(rows.count), input.size[kHeight]);
    dispatch_compute_type(input.dtype, [&]<class T>(T) {
      const T* first = static_cast<const T*>(input.data) + offset_of({image, 0, top + inside.first, 0}, input.stride);
      for (int64_t plane = 0; plane < channels.count; ++plane) {
        copy_rows(first + ((channels.first + plane) * input.channel_stride), inside.count,
                  padded + (plane * plane_floats_) + (inside.first * pitch_));
      }
    });
    const int64_t taps = layer_.filter.taps;
    const int64_t direction = layer_.transposed ? -1 : 1;
    void* corner =
        advance(output.data, output.dtype,
                offset_of({image, 0, rows.first, 0}, output.stride) + (channels.first * output.channel_stride));
    // Whole vectors spill from narrow rows into those below, so those are written in order, and not in place.
    const bool is_narrow = width_ < kLanes;
    const int64_t pixels = rows.count * width_;
    Strip strips[kBandStrips];
    const int64_t count = ceil_div(rows.count, length_);
    for (int64_t index = 0, row = 0; index < count; ++index, row += length_) {
      strips[index] = {
          .input = padded + (row * stride_ * pitch_),
          .input_step = pitch_,
          .present = bits_of(part_inside((row * stride_) - inside.first, inputs_of(length_), inside.count)),
          .lines = sliding_.kernel[kWidth],
          .weights = weights + (channels.first * taps) + (layer_.transposed ? taps - 1 : 0),
          .weight_step = direction * sliding_.kernel[kWidth],
          .weight_line = direction,
          .output = advance(is_narrow ? narrow : corner, output.dtype, row * width_),
          .output_step = width_,
          .outputs = std::min(length_, rows.count - row),
          .lanes = width_};
    }
    const int64_t size = size_of(output.dtype);
    const int64_t plane_bytes = (is_narrow ? pixels : output.channel_stride) * size;
    for (int64_t channel = channels.first; channel < channels.first + channels.count; ++channel) {
      for (Strip& strip : std::span(strips, count)) {
        kernel_(strip, phase_step_, layer_.bias != nullptr ? layer_.bias[channel] : 0);
        strip.input = static_cast<const float*>(strip.input) + plane_floats_;
        strip.weights += taps;
        strip.output = static_cast<char*>(strip.output) + plane_bytes;
      }
    }
    for (int64_t plane = 0; is_narrow && plane < channels.count; ++plane) {
      std::memcpy(static_cast<char*>(corner) + (plane * output.channel_stride * size),
                  static_cast<char*>(narrow) + (plane * plane_bytes), plane_bytes);
    }
    if (layer_.epilogue != nullptr) layer_.epilogue->apply(corner, channels.count, pixels);
  }

  const Layer& layer_;
  const Sliding& sliding_;
  int64_t stride_, height_, width_, band_, margin_, phase_step_, pitch_;
  int64_t plane_floats_ = inputs_of(band_) * pitch_;
  int64_t length_ = even_piece(band_, kStrip, 1);
  void (*kernel_)(const Strip&, int64_t, float) = kernel_for<DownColumns>(layer_.output.dtype, sliding_.kernel[kHeight],
                                                                          stride_);
};

}  // namespace

bool direct_depthwise_forward(const Layer& layer) {
  const Filter& filter = layer.filter;
  const Image& input = layer.input;
  const Image& output = layer.output;
  const Sliding sliding = forward_sliding(layer);
  if (filter.inputs != 1 || filter.outputs != 1 || !layer.is_flat() || sliding.dilation != Extent{1, 1, 1, 1} ||
      (layer.transposed && volume(sliding.stride) > 1) || std::ranges::min(sliding.padding) < 0) {
    return false;
  }
  if (input.channel_stride == 1 && output.channel_stride == 1 && filter.groups >= kLanes &&
      has_kernel(sliding.kernel[kWidth], sliding.stride[kWidth])) {
    InterleavedDepthwise(layer, sliding).run();
    return true;
  }
  const int64_t width = output.size[kWidth];
  if (input.stride[kWidth] != 1 || output.stride[kWidth] != 1 || output.stride[kHeight] != width ||
      width <= kLanes / 2 || filter.groups < 2 || filter.tap_stride != 1 || filter.group_stride != filter.taps ||
      sliding.stride[kWidth] != sliding.stride[kHeight] ||
      !has_kernel(sliding.kernel[kHeight], sliding.stride[kHeight])) {
    return false;
  }
  PlanarDepthwise(layer, sliding).run();
  return true;
}

}  // namespace npu::kernels::spatial
