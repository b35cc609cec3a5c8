// Convolution as a plain matrix product of the filter and a copy of each output pixel's patch of the input. It pays
// where the copy is small beside the arithmetic, as with a stride or with many output channels.

#include <numeric>

#include "kernels/gemm/strategies.h"
#include "kernels/spatial/conv_layer.h"

namespace npu::kernels::spatial {
namespace {

// Patches that a task copies for itself stay in its L2 cache. The threads share larger ones.
constexpr int64_t kOwnPatchFloats = 24 << 10;
constexpr int64_t kSharedPatchFloats = 1 << 20;
constexpr int64_t kLargestSmallFilter = 64 << 10;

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

// target[channel][tap][pixel], for some channels and some rows of one planar image's output. Padding is not written.
template <class T, int kStep>
void copy_planar_patches(const Layer& layer, int64_t image, Range channels, Range rows, T* target, int64_t pitch) {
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

// target[pixel][tap][channel] in float32, for some columns of one row of the output, from an input with its channels
// last. Each run of values may spill into the next, which is written later, and the last into a spare vector.
template <class T>
void copy_interleaved_patches(const Layer& layer, int64_t image, int64_t row, Range columns, float* target, int64_t pitch) {
  const Image& input = layer.input;
  const Sliding& sliding = layer.sliding;
  const int64_t channels = input.channels;
  const int64_t taps = sliding.kernel[kWidth];
  const int64_t step = sliding.stride[kWidth] * input.stride[kWidth];
  const T* const data = static_cast<const T*>(input.data);
  const int64_t last = offset_of({input.size[0] - 1, 0, input.size[kHeight] - 1, input.size[kWidth] - 1}, input.stride);
  const auto copy = [=](int64_t from, int64_t count, float* to, int64_t pixels) {
    for (; pixels > 0; --pixels, from += step, to += pitch) {
      if (from + count + kLanes <= last) [[likely]] {
        for (int64_t index = 0; index < count; index += kLanes) store(to + index, load(data + from + index));
      } else {
        for_each_vector(count, [&](int64_t index, auto lanes) { store(to + index, load(data + from + index, lanes)); });
      }
    }
  };
  const auto clear = [=](int64_t count, float* to, int64_t pixels) {
    for (; pixels > 0; --pixels, to += pitch) {
      for (int64_t index = 0; index < count; index += kLanes) store(to + index, Vec{});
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
          float* to = target + ((column - columns.first) * pitch) + (across * channels);
          at >= 0 && at < input.size[kWidth] ? copy(source_of(at), channels, to, 1) : clear(channels, to, 1);
        }
      }
    };
    copy_by_taps(columns.first, inner);
    copy(source_of(input_index(sliding, kWidth, inner, 0)), taps * channels, target + ((inner - columns.first) * pitch), inner_end - inner);
    copy_by_taps(inner_end, end);
  }
}

int64_t depth_of(const Filter& filter) { return filter.inputs * filter.taps; }

int64_t tasks_worth(const Layer& layer) {
  return layer.positions() * (depth_of(layer.filter) + kLanes) * ceil_div(layer.filter.outputs, kLanes) / kTaskCost;
}

// The filter, where it lies, by panels of the patches: each row of the product is a plane of the output.
class PlanarPatches {
 public:
  explicit PlanarPatches(const Layer& layer)
      : layer_(layer),
        filter_(layer.filter),
        word_(word_for(filter_.dtype, filter_.dtype)),
        words_(words_in(depth_of(filter_), word_)),
        width_(layer.output.size[kWidth]) {}

  void run() const {
    const int64_t images = layer_.output.size[0];
    const int64_t height = layer_.output.size[kHeight];
    const int64_t own_rows = rows_near(std::max({kOwnPatchFloats / words_, int64_t{96}, 2 * kTileColumns}));
    const bool is_shared =
        images * ceil_div(height, own_rows) < std::min<int64_t>(3 * thread_count(), tasks_worth(layer_) / 8);
    const int64_t rows =
        is_shared ? even_piece(height, kSharedPatchFloats / words_ / width_, 1) : std::min(own_rows, height);
    const int64_t bands = ceil_div(height, rows);
    share_items(images * bands, is_shared ? 1 : tasks_worth(layer_), [&](int64_t begin, int64_t end) {
      const Scratch<float> panels(words_ * round_up(rows * width_, kTileColumns));
      for (int64_t item = begin; item < end; ++item) {
        multiply(item / bands, piece_of(height, rows, item % bands), panels.data());
      }
    });
  }

 private:
  // At least so many pixels, in rows that fill their last vector if that is near.
  int64_t rows_near(int64_t pixels) const {
    const int64_t rows = ceil_div(pixels, width_);
    const int64_t unit = kLanes / std::gcd(width_, kLanes);
    return unit <= 2 * rows ? round_up(rows, unit) : rows;
  }

  void multiply(int64_t image, Range rows, float* panels) const {
    const Image& output = layer_.output;
    parallel_for(ceil_div(filter_.inputs, 2), grain_for(4 * filter_.taps * rows.count * width_),
                 [&](int64_t begin, int64_t end) {
                   const Range channels{2 * begin, std::min(2 * end, filter_.inputs) - (2 * begin)};  // whole words
                   filter_.dtype == DType::Float32 ? pack<float>(image, channels, rows, panels)
                                                   : pack<uint16_t>(image, channels, rows, panels);
                 });
    void* corner = advance(output.data, output.dtype, offset_of({image, 0, rows.first, 0}, output.stride));
    multiply_packed({.m = filter_.outputs,
                     .n = rows.count * width_,
                     .k = depth_of(filter_),
                     .a = {filter_.data, filter_.dtype, filter_.output_stride},
                     .b = {nullptr, filter_.dtype},
                     .out = {corner, output.dtype, output.channel_stride},
                     .addend = {layer_.bias, DType::Float32, 1, 0},
                     .epilogue = layer_.epilogue},
                    panels);
  }

  // A few channels at a time, through the L1 cache. The padding is at the same places each time, and stays zero.
  template <class T>
  void pack(int64_t image, Range channels, Range rows, float* panels) const {
    const int64_t step = layer_.sliding.stride[kWidth] * layer_.input.stride[kWidth];
    const auto copy = step == 1   ? copy_planar_patches<T, 1>
                      : step == 2 ? copy_planar_patches<T, 2>
                                  : copy_planar_patches<T, 0>;
    const int64_t pixels = rows.count * width_;
    const int64_t pitch = round_up(pixels, kLanes);
    const int64_t batch =
        std::min(round_up(ceil_div(4096, filter_.taps * pitch), word_ == Word::Float ? 1 : 2), channels.count);
    const Scratch<T> patches(batch * filter_.taps * pitch);
    std::fill_n(patches.data(), batch * filter_.taps * pitch, T{});
    for (int64_t done = 0; done < channels.count; done += batch) {
      const Range part{channels.first + done, std::min(batch, channels.count - done)};
      copy(layer_, image, part, rows, patches.data(), pitch);
      pack_panels({patches.data(), filter_.dtype, pitch}, part.count * filter_.taps, pitch, word_,
                  panels + (words_in(part.first * filter_.taps, word_) * kTileColumns), words_);
    }
  }

  const Layer& layer_;
  const Filter& filter_;
  Word word_;
  int64_t words_;
  int64_t width_;
};

// The patches by panels of the filter: each row of the product is a pixel of the output.
class InterleavedPatches {
 public:
  explicit InterleavedPatches(const Layer& layer)
      : layer_(layer),
        filter_(layer.filter),
        depth_(depth_of(filter_)),
        pitch_(spread_stride(depth_ + kLanes)),
        panels_(ceil_div(filter_.outputs, kTileColumns)),
        is_small_(depth_ * filter_.outputs <= kLargestSmallFilter),
        whole_(
            layer, {kPatchLayout}, panels_ * depth_ * kTileColumns,
            [&](float* target) {
              parallel_for(panels_, grain_for(depth_ * kTileColumns), [&](int64_t begin, int64_t end) {
                stage_panels({begin, end - begin}, target + (begin * depth_ * kTileColumns));
              });
            },
            is_small_) {}

  void run() const {
    const int64_t pixels = layer_.positions();
    const int64_t band = even_piece(pixels, (is_small_ ? kOwnPatchFloats : kSharedPatchFloats) / pitch_,
                                    is_small_ ? 2 * kTileRows : 8 * kTileRows);
    share_items(ceil_div(pixels, band), is_small_ ? tasks_worth(layer_) : 1, [&](int64_t begin, int64_t end) {
      const Scratch<float> patches(std::min(band, pixels) * pitch_);
      for (int64_t item = begin; item < end; ++item) multiply(piece_of(pixels, band, item), patches.data());
    });
  }

 private:
  void stage_panels(Range panels, float* target) const {
    for (int64_t panel = 0; panel < panels.count; ++panel) {
      Block block = filter_.block(0, piece_of(filter_.outputs, kTileColumns, panels.first + panel), {0, filter_.inputs},
                                  kTileColumns);
      block.row_pitch = kTileColumns;
      block.item_pitch = filter_.inputs * kTileColumns;
      stage(block, target + (panel * depth_ * kTileColumns));
    }
  }

  GemmParams product_for(Range pixels, const float* patches, Range panels) const {
    const int64_t first = panels.first * kTileColumns;
    const Image& output = layer_.output;
    return {.m = pixels.count,
            .n = std::min(panels.count * kTileColumns, filter_.outputs - first),
            .k = depth_,
            .a = {patches, DType::Float32, pitch_},
            .b = {nullptr, DType::Float32, 1, depth_},
            .out = OutputMatrix{output.data, output.dtype, output.channels}.from(pixels.first, first),
            .addend = Matrix{layer_.bias}.from(0, first),
            .epilogue = layer_.epilogue};
  }

  void multiply(Range pixels, float* patches) const {
    parallel_for(pixels.count, is_small_ ? pixels.count : grain_for(depth_), [&](int64_t begin, int64_t end) {
      const auto copy = dispatch_compute_type(layer_.input.dtype, []<class T>(T) { return copy_interleaved_patches<T>; });
      const int64_t height = layer_.output.size[kHeight];
      const int64_t width = layer_.output.size[kWidth];
      while (begin < end) {
        const int64_t pixel = pixels.first + begin;
        const Range columns{pixel % width, std::min(width - (pixel % width), end - begin)};
        copy(layer_, pixel / width / height, pixel / width % height, columns, patches + (begin * pitch_), pitch_);
        begin += columns.count;
      }
    });
    if (whole_.data() != nullptr) return multiply_packed(product_for(pixels, patches, {0, panels_}), whole_.data());
    parallel_tasks(panels_, [&](int64_t panel) {
      const Scratch<float> own(depth_ * kTileColumns);
      stage_panels({panel, 1}, own.data());
      multiply_piece({product_for(pixels, patches, {panel, 1}), own.data()});
    });
  }

  const Layer& layer_;
  const Filter& filter_;
  int64_t depth_, pitch_, panels_;
  bool is_small_;
  StagedFilter whole_;
};

bool has_dense_pixels(const Image& image, int64_t step) {
  const Extent dense = dense_strides(image.size);
  for (const int axis : {kHeight, kWidth}) {
    if (image.size[axis] > 1 && image.stride[axis] != dense[axis] * step) return false;
  }
  return true;
}

}  // namespace

bool patches_forward(const Layer& layer) {
  const Filter& filter = layer.filter;
  const Image& output = layer.output;
  if (layer.transposed || filter.groups != 1 || !layer.is_flat() || filter.outputs < 16) {
    return false;
  }
  const int64_t plane = dense_strides(output.size)[0];
  if (layer.input.channel_stride == 1 && output.channel_stride == 1 && has_dense_pixels(output, output.channels) &&
      (output.size[0] == 1 || output.stride[0] == plane * output.channels)) {
    if (filter.outputs < 32 && filter.inputs >= kLanes && filter.taps > 1) return false;
    InterleavedPatches(layer).run();
    return true;
  }
  const bool has_plain_rows =
      (filter.taps == 1 || filter.tap_stride == 1) && (filter.inputs == 1 || filter.input_stride == filter.taps);
  if (!has_plain_rows || !has_dense_pixels(output, 1) || plane < least_planar_pixels(layer, true) ||
      depth_of(filter) * output.size[kWidth] > kSharedPatchFloats) {
    return false;
  }
  // The direct algorithm stages each pixel once, whatever the taps, but is slow to do so with few channels.
  if (filter.outputs < 64 && filter.inputs >= kLanes && filter.taps > volume(layer.sliding.stride)) return false;
  PlanarPatches(layer).run();
  return true;
}

}  // namespace npu::kernels::spatial
