// Convolution as a plain matrix product of the filter and a copy of each output pixel's patch of the input. It pays
// where the copy is small beside the arithmetic, as with a stride or with many output channels.

#include <numeric>

#include "kernels/gemm/strategies.h"
#include "kernels/spatial/patches.h"

namespace npu::kernels::spatial {
namespace {

// Patches that a task copies for itself stay in its L2 cache.
constexpr int64_t kOwnPatchFloats = 24 << 10;
constexpr int64_t kLargestSmallFilter = 64 << 10;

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
    const int64_t pixels = rows.count * width_;
    const int64_t pitch = round_up(pixels, kLanes);
    const int64_t batch =
        std::min(round_up(ceil_div(4096, filter_.taps * pitch), word_ == Word::Float ? 1 : 2), channels.count);
    const Scratch<T> patches(batch * filter_.taps * pitch);
    std::fill_n(patches.data(), batch * filter_.taps * pitch, T{});
    for (int64_t done = 0; done < channels.count; done += batch) {
      const Range part{channels.first + done, std::min(batch, channels.count - done)};
      copy_planar_patches(layer_, image, part, rows, patches.data(), pitch);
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
      copy_interleaved_patches(layer_, {pixels.first + begin, end - begin}, patches + (begin * pitch_), DType::Float32,
                               pitch_);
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

}  // namespace

bool patches_forward(const Layer& layer) {
  const Filter& filter = layer.filter;
  const Image& output = layer.output;
  if (layer.transposed || filter.groups != 1 || !layer.is_flat() || filter.outputs < 16) {
    return false;
  }
  const int64_t plane = dense_strides(output.size)[0];
  if (suits_interleaved_patches(layer)) {
    if (filter.outputs < 32 && filter.inputs >= kLanes && filter.taps > 1) return false;
    InterleavedPatches(layer).run();
    return true;
  }
  const bool has_plain_rows =
      (filter.taps == 1 || filter.tap_stride == 1) && (filter.inputs == 1 || filter.input_stride == filter.taps);
  if (!has_plain_rows || !suits_planar_patches(layer) || plane < least_planar_pixels(layer, true)) {
    return false;
  }
  // The direct algorithm stages each pixel once, whatever the taps, but is slow to do so with few channels.
  if (filter.outputs < 64 && filter.inputs >= kLanes && filter.taps > volume(layer.sliding.stride)) return false;
  PlanarPatches(layer).run();
  return true;
}

}  // namespace npu::kernels::spatial
