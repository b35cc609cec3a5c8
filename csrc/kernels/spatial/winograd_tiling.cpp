#include "kernels/spatial/winograd_tiling.h"

#include <cmath>

namespace npu::kernels::spatial::winograd {
namespace {

constexpr int64_t kFewestTaps = 2;
constexpr int64_t kMostTaps = 5;
constexpr int64_t kLargestStride = 2;
constexpr int64_t kLargestKernel = kMostTaps * kLargestStride;

template <template <int, bool> class Transform, bool kFilter>
auto transform_for(int64_t length) {
  constexpr std::array kByLength{&transform_square<Transform<2, kFilter>>, &transform_square<Transform<3, kFilter>>,
                                 &transform_square<Transform<4, kFilter>>, &transform_square<Transform<5, kFilter>>};
  return kByLength[length - 2];
}

// Which square: the channels are counted in vectors.
struct SquareIndex {
  int64_t vector, phase, tile;
};

int64_t staging_pitch(const Image& image, Range channels, const Box& pixels) {
  return std::min(round_up(channels_per_pass(image, volume(pixels.size)), kLineChannels),
                  round_up(channels.count, kLanes));
}

// Copies a square kernel of vectors between two row lengths.
void copy_kernel(const float* source, int64_t source_row, int64_t source_pitch, float* target, int64_t target_row,
                 int64_t target_pitch, int64_t kernel) {
  for (int64_t row = 0; row < kernel; ++row) {
    for (int64_t column = 0; column < kernel; ++column) {
      store(target + (((row * target_row) + column) * target_pitch),
            load(source + (((row * source_row) + column) * source_pitch)));
    }
  }
}

}  // namespace

bool Tiling::suits(const Layer& layer) {
  const Sliding& sliding = layer.sliding;
  const int64_t kernel = sliding.kernel[kWidth];
  const int64_t stride = sliding.stride[kWidth];
  const int64_t taps = ceil_div(kernel, stride);
  return sliding.kernel == Extent{1, 1, kernel, kernel} && sliding.stride == Extent{1, 1, stride, stride} &&
         sliding.dilation == Extent{1, 1, 1, 1} && sliding.padding[kDepth] == 0 && stride <= kLargestStride &&
         taps >= kFewestTaps && taps <= kMostTaps;
}

// In a transposed layer, output j * stride + phase - padding is the sum over u of tap u * stride + phase and input j -
// u.
Tiling::Tiling(const Layer& layer)
    : layer_(layer),
      kernel_(layer.sliding.kernel[kWidth]),
      stride_(layer.sliding.stride[kWidth]),
      taps_(ceil_div(kernel_, stride_)),
      grid_(layer.output.size) {
  const int64_t side = kSide + 1 - taps_;
  input_.spacing = layer.transposed ? 1 : stride_;
  output_.spacing = layer.transposed ? stride_ : 1;
  input_.step = side * input_.spacing;
  output_.step = side * output_.spacing;
  input_.overlap = (taps_ - 1) * input_.spacing;
  for (const int axis : {kHeight, kWidth}) {
    const int64_t padding = layer.sliding.padding[axis];
    input_.origin[axis] = layer.transposed ? (padding / stride_) - (taps_ - 1) : -padding;
    output_.origin[axis] = layer.transposed ? -(padding % stride_) : 0;
    grid_[axis] = ceil_div(grid_[axis] - output_.origin[axis], output_.step);
  }
}

Box Tiling::Placement::pixels_of(Box tiles) const {
  for (const int axis : {kHeight, kWidth}) {
    tiles.origin[axis] = origin[axis] + (tiles.origin[axis] * step);
    tiles.size[axis] = (tiles.size[axis] * step) + overlap;
  }
  return tiles;
}

// Calls `body(index, square)` on the staged pixels of a box of tiles.
template <class Body>
void Tiling::for_each_square(const Placement& placement, const Box& tiles, Range channels, float* staged, int64_t pitch,
                             const Body& body) {
  const Extent size = placement.pixels_of(tiles).size;
  const int64_t row = size[kWidth] * pitch;
  const int64_t spacing = placement.spacing;
  for (int64_t lane = 0; lane < channels.count; lane += kLineChannels) {
    const int64_t vectors = ceil_div(std::min(kLineChannels, channels.count - lane), kLanes);
    SquareIndex index{};
    for_each_index({tiles.size[0] * tiles.size[kDepth], tiles.size[kHeight], spacing, spacing}, [&](const Extent& at) {
      const auto [plane, tile_row, phase_row, phase_column] = at;
      index.phase = (phase_row * spacing) + phase_column;
      index.tile = ((plane * tiles.size[kHeight]) + tile_row) * tiles.size[kWidth];
      const int64_t first_row = (plane * size[kHeight]) + (tile_row * placement.step) + phase_row;
      Square square{staged + (first_row * row) + (phase_column * pitch) + lane, spacing * row, spacing * pitch};
      for (int64_t column = 0; column < tiles.size[kWidth]; ++column, ++index.tile) {
        for (int64_t vector = 0; vector < vectors; ++vector) {
          index.vector = ((channels.first + lane) / kLanes) + vector;
          body(index, square.moved(vector * kLanes));
        }
        square.corner += placement.step * pitch;
      }
    });
  }
}

template <class Body>
void Tiling::read_squares(const Image& image, Range channels, const Placement& placement, const Box& tiles,
                          const Body& body) {
  const Box box = placement.pixels_of(tiles);
  const Window window = Window::dense(box.size);
  const int64_t pitch = staging_pitch(image, channels, box);
  const Scratch<float> staged(volume(box.size) * pitch);
  for (int64_t pass = 0; pass * pitch < channels.count; ++pass) {
    const Range part = piece_of(channels.count, pitch, pass);
    gather(image, {channels.first + part.first, part.count}, box.origin, window, 0, staged.data(), pitch);
    for_each_square(placement, tiles, part, staged.data(), pitch, body);
  }
}

// Every strideth tap of a kernel whose sides are padded to a multiple of the stride. A transposed layer has it turned
// by half a circle.
Square Tiling::taps_of(float* kernel, int64_t phase, int64_t pitch) const {
  const int64_t row = taps_ * stride_ * pitch;
  const Square taps{kernel + (phase / stride_ * row) + (phase % stride_ * pitch), stride_ * row, stride_ * pitch};
  if (!layer_.transposed) return taps;
  return {taps.corner + ((taps_ - 1) * (taps.row_step + taps.column_step)), -taps.row_step, -taps.column_step};
}

void Tiling::transform_inputs(int64_t group, Range inputs, int64_t origin, const Box& tiles,
                              const InputPoints& target) const {
  read_squares(layer_.input, layer_.input_channels(group, inputs), input_, tiles,
               [&](const SquareIndex& index, const Square& pixels) {
                 const int64_t channel = inputs.first - origin + (index.vector * kLanes);
                 transform_square<InputTransform>(pixels, target.points_of(index.tile, channel, index.phase));
               });
}

void Tiling::transform_output_gradients(int64_t group, Range outputs, const Box& tiles,
                                        const PointMatrices& target) const {
  const auto transform = transform_for<ToPoints, false>(kSide + 1 - taps_);
  read_squares(layer_.output, layer_.output_channels(group, outputs), output_, tiles,
               [&](const SquareIndex& index, const Square& pixels) {
                 transform(pixels, target.points_of(index.tile, index.vector * kLanes));
               });
}

void Tiling::transform_filter(int64_t group, Range outputs, Range inputs, int64_t origin, const PointMatrices& target,
                              float* staged) const {
  constexpr int64_t kStagedTaps = 256;
  alignas(64) float own[kStagedTaps * kLineChannels];
  const Filter& filter = layer_.filter;
  const int64_t pitch = staged != nullptr ? round_up(outputs.count, kLanes) : kLineChannels;
  const int64_t inputs_per_pass = std::min<int64_t>(16, kStagedTaps / filter.taps);
  for (int64_t first = inputs.first; first < inputs.first + inputs.count; first += inputs_per_pass) {
    const Range part{first, std::min(inputs_per_pass, inputs.first + inputs.count - first)};
    for (int64_t lane = 0; lane < outputs.count; lane += kLineChannels) {
      const Range lanes{lane, std::min(kLineChannels, outputs.count - lane)};
      if (staged == nullptr) stage(filter.block(group, {outputs.first + lane, lanes.count}, part, pitch), own);
      transform_kernels(staged != nullptr ? staged + (first * filter.taps * pitch) + lane : own, pitch, lanes, part,
                        origin, target);
    }
  }
}

void Tiling::transform_kernels(float* kernels, int64_t pitch, Range lanes, Range inputs, int64_t origin,
                               const PointMatrices& target) const {
  alignas(64) float padded[kLargestKernel * kLargestKernel * kLanes];
  const int64_t side = taps_ * stride_;
  const bool pads = side != kernel_;
  if (pads) std::fill_n(padded, side * side * kLanes, 0.0F);
  const auto transform = transform_for<ToPoints, true>(taps_);
  const int64_t kernel_floats = layer_.filter.taps * pitch;
  for (int64_t phase = 0; phase < stride_ * stride_; ++phase) {
    const Square first_taps = pads ? taps_of(padded, phase, kLanes) : taps_of(kernels, phase, pitch);
    Square columns[kLineChannels / kLanes];
    for (int64_t lane = 0; lane < lanes.count; lane += kLanes) {
      columns[lane / kLanes] =
          target.points_of(0, ((lanes.first + lane) * output_phases()) + (layer_.transposed ? phase * kLanes : 0));
    }
    for (int64_t input = 0; input < inputs.count; ++input) {
      const int64_t row = InputPoints::depth_of(layer_.filter.inputs - origin, input_phases(),
                                                inputs.first - origin + input, layer_.transposed ? 0 : phase);
      for (int64_t lane = 0; lane < lanes.count; lane += kLanes) {
        const int64_t offset = (input * kernel_floats) + lane;
        if (pads) copy_kernel(kernels + offset, kernel_, pitch, padded, side, kLanes, kernel_);
        transform(first_taps.moved(pads ? 0 : offset), columns[lane / kLanes].moved(row * kPanel));
      }
    }
  }
}

bool Tiling::write_outputs(int64_t group, Range outputs, const Box& tiles, const PointMatrices& products) const {
  const Box whole = output_.pixels_of(tiles);
  Box inside = whole;
  int64_t skipped = 0;
  for (const int axis : {kHeight, kWidth}) {
    inside.origin[axis] = std::max<int64_t>(whole.origin[axis], 0);
    inside.size[axis] = std::min(whole.origin[axis] + whole.size[axis], layer_.output.size[axis]) - inside.origin[axis];
    skipped += (inside.origin[axis] - whole.origin[axis]) * dense_strides(whole.size)[axis];
  }
  const auto transform = transform_for<FromPoints, false>(kSide + 1 - taps_);
  const int64_t pitch = staging_pitch(layer_.output, outputs, whole);
  const Scratch<float> staged(volume(whole.size) * pitch);
  Vec poison{};
  for (int64_t pass = 0; pass * pitch < outputs.count; ++pass) {
    const Range part = piece_of(outputs.count, pitch, pass);
    for_each_square(output_, tiles, part, staged.data(), pitch, [&](const SquareIndex& index, const Square& pixels) {
      const int64_t column = ((index.vector * output_phases()) + index.phase) * kLanes;
      poison += 0.0F * transform(products.points_of(index.tile, column), pixels);
    });
    layer_.write(layer_.output_channels(group, {outputs.first + part.first, part.count}), inside,
                 &staged[skipped * pitch], whole.size, pitch);
  }
  return std::isfinite(reduce_sum(poison));
}

bool Tiling::finish_filter_gradient(const GradientPart& part, const PointMatrices& sums, float* result,
                                    int64_t pitch) const {
  alignas(64) float padded[kLargestKernel * kLargestKernel * kLanes];
  const int64_t side = taps_ * stride_;
  const auto transform = transform_for<FromPoints, true>(taps_);
  Vec poison{};
  for (int64_t input = 0; input < part.inputs.count; ++input) {
    for (int64_t lane = 0; lane < part.outputs.count; lane += kLanes) {
      float* kernel = result + (input * layer_.filter.taps * pitch) + lane;
      for (int64_t phase = 0; phase < input_phases(); ++phase) {
        const Square taps = side == kernel_ ? taps_of(kernel, phase, pitch) : taps_of(padded, phase, kLanes);
        poison += 0.0F * transform(sums.points_of((input * input_phases()) + phase, lane), taps);
      }
      if (side != kernel_) copy_kernel(padded, side, kLanes, kernel, kernel_, pitch, kernel_);
    }
  }
  return std::isfinite(reduce_sum(poison));
}

}  // namespace npu::kernels::spatial::winograd
