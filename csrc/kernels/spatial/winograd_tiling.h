#pragma once

// Takes a layer's images and filter to Winograd's 36 points and back.
//
// A stride s splits the pixels into s^2 phases, each a convolution of stride 1 with every sth tap. The phases act as
// further input channels or, in a transposed layer, as further output channels.

#include "kernels/gemm/strategies.h"
#include "kernels/scratch.h"
#include "kernels/spatial/conv_layer.h"
#include "kernels/spatial/indexed_product.h"
#include "kernels/spatial/winograd_transforms.h"

namespace npu::kernels::spatial::winograd {

constexpr int64_t kSide = 6;
constexpr int64_t kPoints = kSide * kSide;

// Channels that are transformed together, since they fill a cache line at each point.
constexpr int64_t kLineChannels = 16;

// Transformed inputs, as [pass][point][tile][depth], so that the products read them in order. The depth runs over
// [vector of channels][phase][channel].
class InputPoints {
 public:
  InputPoints(int64_t channels, int64_t phases, int64_t capacity, int64_t pass_depth)
      : channels_(channels),
        phases_(phases),
        pass_depth_(pass_depth),
        tile_pitch_(
            std::min(pass_depth, depth_of(channels, phases, (channels - 1) / kLanes * kLanes, phases - 1) + kLanes)),
        point_pitch_(spread_stride(capacity * tile_pitch_)),
        data_(ceil_div(channels * phases, pass_depth) * kPoints * point_pitch_) {}

  static int64_t depth_of(int64_t channels, int64_t phases, int64_t channel, int64_t phase) {
    const int64_t first = channel / kLanes * kLanes;
    return (first * phases) + (phase * std::min(kLanes, channels - first)) + (channel - first);
  }

  int64_t tile_pitch() const { return tile_pitch_; }
  float* at(int64_t point, int64_t depth) const {
    return &data_[(((depth / pass_depth_ * kPoints) + point) * point_pitch_) + (depth % pass_depth_)];
  }
  // A partial vector spills into the next phase, so phases are written in order.
  Square points_of(int64_t tile, int64_t channel, int64_t phase) const {
    return {at(0, depth_of(channels_, phases_, channel, phase)) + (tile * tile_pitch_), kSide * point_pitch_,
            point_pitch_};
  }

 private:
  int64_t channels_, phases_, pass_depth_, tile_pitch_, point_pitch_;
  Scratch<float> data_;
};

// [panel of columns][point][row][column], with an odd number of cache lines to a point, which spreads the points over
// the cache's sets. Output channels are columns, as [vector of channels][phase][lane].
class PointMatrices {
 public:
  PointMatrices(int64_t rows, int64_t width)
      : pitch_(pitch_of(rows)), data_(own_.emplace(floats(rows, width)).data()) {}
  PointMatrices(int64_t rows, float* data) : pitch_(pitch_of(rows)), data_(data) {}

  static int64_t floats(int64_t rows, int64_t width) { return ceil_div(width, kPanel) * kPoints * pitch_of(rows); }

  int64_t panel_stride() const { return kPoints * pitch_; }
  float* at(int64_t point, int64_t row, int64_t column) const {
    return &data_[(column / kPanel * panel_stride()) + (point * pitch_) + (row * kPanel) + (column % kPanel)];
  }
  Square points_of(int64_t row, int64_t column) const { return {at(0, row, column), kSide * pitch_, pitch_}; }

 private:
  static int64_t pitch_of(int64_t rows) { return spread_stride(rows * kPanel); }

  int64_t pitch_;
  std::optional<Scratch<float>> own_;
  float* data_;
};

// Channels are those of one group. The functions that leave the points return whether every result is finite.
class Tiling {
 public:
  static bool suits(const Layer& layer);
  explicit Tiling(const Layer& layer);

  const Extent& grid() const { return grid_; }
  int64_t input_phases() const { return input_.spacing * input_.spacing; }
  int64_t output_phases() const { return output_.spacing * output_.spacing; }

  // `inputs` start at a whole vector of `target`, whose first channel is `origin`.
  void transform_inputs(int64_t group, Range inputs, int64_t origin, const Box& tiles, const InputPoints& target) const;
  // The rows of `target` are as InputPoints' depth, from channel `origin` on. `staged`, if not null, has these outputs'
  // taps as [input][tap][outputs in whole vectors], for all the inputs.
  void transform_filter(int64_t group, Range outputs, Range inputs, int64_t origin, const PointMatrices& target,
                        float* staged = nullptr) const;
  bool write_outputs(int64_t group, Range outputs, const Box& tiles, const PointMatrices& products) const;

  // For a layer that is not transposed. The result is in the filter's staged form.
  void transform_output_gradients(int64_t group, Range outputs, const Box& tiles, const PointMatrices& target) const;
  bool finish_filter_gradient(const GradientPart& part, const PointMatrices& sums, float* result, int64_t pitch) const;

 private:
  // Where the tiles lie in an image.
  struct Placement {
    Extent origin;    // of the first tile
    int64_t spacing;  // of a tile's pixels
    int64_t step;     // from a tile to the next
    int64_t overlap;

    Box pixels_of(Box tiles) const;
  };

  template <class Body>
  static void for_each_square(const Placement& placement, const Box& tiles, Range channels, float* staged,
                              int64_t pitch, const Body& body);
  template <class Body>
  static void read_squares(const Image& image, Range channels, const Placement& placement, const Box& tiles,
                           const Body& body);

  void transform_kernels(float* kernels, int64_t pitch, Range lanes, Range inputs, int64_t origin,
                         const PointMatrices& target) const;
  Square taps_of(float* kernel, int64_t phase, int64_t pitch) const;

  Layer layer_;
  int64_t kernel_;
  int64_t stride_;
  int64_t taps_;  // of a phase, along an axis
  Extent grid_;
  Placement input_{};
  Placement output_{};
};

}  // namespace npu::kernels::spatial::winograd
