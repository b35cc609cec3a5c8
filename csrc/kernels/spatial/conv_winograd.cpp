// Convolution on tiles of 6x6 inputs. Each of a transformed tile's 36 points is a matrix product of its own: tiles by
// input channels by output channels.

#include <atomic>

#include "kernels/parallel.h"
#include "kernels/spatial/winograd_tiling.h"

namespace npu::kernels::spatial {
namespace {

using winograd::InputPoints;
using winograd::kPoints;
using winograd::PointMatrices;
using winograd::Tiling;

// These keep a task's transformed inputs, filter and products about the size of a second-level cache.
constexpr int64_t kTilesPerBox = 32;
constexpr int64_t kWidestBox = 16;
constexpr int64_t kRowsPerPass = 64;
constexpr int64_t kWholeDepth = std::numeric_limits<int32_t>::max();
constexpr int64_t kLargestSharedFilter = int64_t{256} * 128;

class Forward {
 public:
  explicit Forward(const Layer& layer)
      : layer_(layer),
        filter_(layer.filter),
        tiling_(layer),
        rows_(filter_.inputs * tiling_.input_phases()),
        shares_filter_(should_share_filter()),
        panel_(choose_panel()),
        panels_(ceil_div(filter_.outputs, panel_)),
        width_(panel_ * tiling_.output_phases()),
        grid_(tiling_.grid(), choose_box_limit(), kWidestBox) {}

  bool run() {
    if (filter_.groups > 1) layer_.packed = nullptr;
    parallel_for(filter_.groups, 2, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) shares_filter_ ? by_boxes(group) : by_panels(group);
    });
    return finite_;
  }

 private:
  bool should_share_filter() const {
    const int64_t columns = filter_.outputs * tiling_.output_phases();
    return rows_ * columns <= kLargestSharedFilter && (columns <= 64 || volume(tiling_.grid()) >= columns);
  }

  int64_t choose_panel() const {
    const int64_t widest = std::max(kPanel / tiling_.output_phases(), kLanes);
    const int64_t panels = std::max<int64_t>(ceil_div(filter_.outputs, widest), shares_filter_ ? 1 : thread_count());
    return round_up(ceil_div(filter_.outputs, panels), kLanes);
  }

  int64_t choose_box_limit() const {
    if (!shares_filter_) return 2 * kTilesPerBox;
    return std::clamp(ceil_div(volume(tiling_.grid()), thread_count()), kTilesPerBox / 4, kTilesPerBox);
  }

  int64_t columns_of(Range outputs) const { return round_up(outputs.count, kLanes) * tiling_.output_phases(); }

  // For each point, the products of `depths` of the inputs.
  void multiply(const InputPoints& inputs, Range depths, const PointMatrices& weights, const Box& box, Range outputs,
                const PointMatrices& products, Lookahead* lookahead) const {
    PanelProduct product{.rows = volume(box.size),
                         .columns = columns_of(outputs),
                         .depth = depths.count,
                         .a = nullptr,
                         .a_stride = inputs.tile_pitch(),
                         .b = nullptr,
                         .b_panel_stride = weights.panel_stride(),
                         .c = nullptr,
                         .c_stride = kPanel,
                         .c_panel_stride = products.panel_stride(),
                         .accumulate = depths.first > 0,
                         .a_is_cold = true,
                         .lookahead = lookahead};
    for (int64_t point = 0; point < kPoints; ++point) {
      product.a = inputs.at(point, depths.first);
      product.b = weights.at(point, 0, 0);
      product.c = products.at(point, 0, 0);
      multiply_panels(product);
    }
  }

  // For many tiles: the filter is transformed once, and each task takes a box of tiles from start to finish.
  void by_boxes(int64_t group) {
    const int64_t vectors = ceil_div(filter_.inputs, kLanes);
    const int64_t panel_floats = PointMatrices::floats(rows_, width_);
    const auto transform = [&](float* target) {
      parallel_for(panels_ * vectors, 2, [&](int64_t begin, int64_t end) {
        for (int64_t item = begin; item < end; ++item) {
          const int64_t panel = item / vectors;
          tiling_.transform_filter(group, piece_of(filter_.outputs, panel_, panel),
                                   piece_of(filter_.inputs, kLanes, item % vectors), 0,
                                   {rows_, target + (panel * panel_floats)});
        }
      });
    };
    const StagedFilter whole(layer_, {kWinogradLayout, panel_, layer_.sliding.stride[kWidth]}, panels_ * panel_floats,
                             transform);
    parallel_tapered(grid_.count(), grid_.count() % thread_count() != 0 ? 2 : 1, [&](int64_t index, Share share) {
      Box box = grid_[index];
      const int axis = box.size[0] > 1 ? 0 : kHeight;
      const auto [begin, end] = share.of(box.origin[axis], box.origin[axis] + box.size[axis]);
      if (!finite_ || begin == end) return;
      box.origin[axis] = begin;
      box.size[axis] = end - begin;
      const InputPoints inputs(filter_.inputs, tiling_.input_phases(), volume(box.size), kWholeDepth);
      const PointMatrices products(volume(box.size), width_);
      tiling_.transform_inputs(group, {0, filter_.inputs}, 0, box, inputs);
      for (int64_t panel = 0; panel < panels_; ++panel) {
        const Range outputs = piece_of(filter_.outputs, panel_, panel);
        multiply(inputs, {0, rows_}, {rows_, whole.data() + (panel * panel_floats)}, box, outputs, products, nullptr);
        if (!tiling_.write_outputs(group, outputs, box, products)) finite_ = false;
      }
    });
  }

  // For few tiles and a large filter, whose transform is several times its size: the inputs are transformed once, and
  // each task transforms its panel of the filter a piece at a time, so that it never leaves the cache.
  void by_panels(int64_t group) {
    const auto stage_all = [&](float* target) {
      parallel_tasks(panels_, [&](int64_t panel) {
        const Range outputs = piece_of(filter_.outputs, panel_, panel);
        stage(filter_.block(group, outputs, {0, filter_.inputs}, round_up(outputs.count, kLanes)),
              target + (outputs.first * filter_.inputs * filter_.taps));
      });
    };
    const StagedFilter whole(layer_, {kWinogradTapsLayout, panel_},
                             round_up(filter_.outputs, kLanes) * filter_.inputs * filter_.taps, stage_all,
                             /*may_use_scratch=*/false);
    const InputPoints inputs(filter_.inputs, tiling_.input_phases(), volume(grid_.box_size()), kRowsPerPass);
    constexpr int64_t kUnit = winograd::kLineChannels;
    for (int64_t index = 0; index < grid_.count() && finite_; ++index) {
      const Box box = grid_[index];
      parallel_for(ceil_div(filter_.inputs, kUnit), 1, [&](int64_t begin, int64_t end) {
        tiling_.transform_inputs(group, {begin * kUnit, std::min(end * kUnit, filter_.inputs) - (begin * kUnit)}, 0,
                                 box, inputs);
      });
      parallel_tapered(panels_, 1,
                       [&](int64_t panel, Share) { multiply_panel(group, panel, box, inputs, whole.data()); });
    }
  }

  void multiply_panel(int64_t group, int64_t panel, const Box& box, const InputPoints& inputs, float* staged) {
    const auto next_task = likely_next_task();
    const int64_t phases = tiling_.input_phases();
    const int64_t pass_inputs = kRowsPerPass / phases;
    const int64_t passes = ceil_div(filter_.inputs, pass_inputs);
    const auto staged_for = [&](Range outputs) {
      return staged != nullptr ? staged + (outputs.first * filter_.inputs * filter_.taps) : nullptr;
    };
    const auto fetch = [&](int64_t which, int64_t pass, int64_t steps) -> Lookahead {
      const Range outputs = piece_of(filter_.outputs, panel_, which);
      const Range channels = piece_of(filter_.inputs, pass_inputs, pass);
      if (staged == nullptr) return filter_.look_ahead(group, outputs, channels, steps);
      const int64_t floats = filter_.taps * round_up(outputs.count, kLanes);
      return {Matrix{staged_for(outputs) + (channels.first * floats)}, 1, channels.count * floats, steps};
    };
    const Range outputs = piece_of(filter_.outputs, panel_, panel);
    const PointMatrices weights(kRowsPerPass, width_);
    const PointMatrices products(volume(box.size), width_);
    for (int64_t pass = 0; pass < passes; ++pass) {
      const Range channels = piece_of(filter_.inputs, pass_inputs, pass);
      tiling_.transform_filter(group, outputs, channels, channels.first, weights, staged_for(outputs));
      const int64_t steps = kPoints * lookahead_steps(volume(box.size), width_, channels.count * phases);
      Lookahead next = pass + 1 < passes ? fetch(panel, pass + 1, steps)
                       : next_task       ? fetch(next_task->first, 0, steps)
                                         : Lookahead{};
      multiply(inputs, {channels.first * phases, channels.count * phases}, weights, box, outputs, products, &next);
    }
    if (!tiling_.write_outputs(group, outputs, box, products)) finite_ = false;
  }

  Layer layer_;
  Filter filter_;
  Tiling tiling_;
  int64_t rows_;
  bool shares_filter_;
  int64_t panel_, panels_, width_;
  BoxGrid grid_;
  std::atomic<bool> finite_ = true;
};

}  // namespace

bool winograd_pays(const Layer& layer) {
  const Filter& filter = layer.filter;
  if (filter.outputs < 16 || !Tiling::suits(layer)) return false;
  constexpr int64_t kTransformCost = 160;
  const Tiling tiling(layer);
  const int64_t output_vectors = ceil_div(filter.outputs, kLanes);
  const int64_t products = filter.inputs * tiling.input_phases() * output_vectors * tiling.output_phases();
  const int64_t transforms =
      (ceil_div(filter.inputs, kLanes) * tiling.input_phases()) + (output_vectors * tiling.output_phases());
  const int64_t cost = (volume(tiling.grid()) * ((kPoints * products) + (kTransformCost * transforms))) +
                       (kTransformCost * products) + (kTaskCost / 2);
  return cost + (cost / 4) < layer.positions() * filter.taps * filter.inputs * output_vectors;
}

bool winograd_forward(const Layer& layer) { return Forward(layer).run(); }

// The gradient is G'[sum over tiles of (B' d) * (A y)]: input channels by tiles by output channels, for each point.
bool winograd_filter_gradient(const Layer& layer) {
  const Filter& filter = layer.filter;
  const Tiling tiling(layer);
  const int64_t phases = tiling.input_phases();
  const int64_t panel = std::min(std::max<int64_t>(kPanel, 64), round_up(filter.outputs, kLanes));
  const int64_t part_inputs = std::min(kRowsPerPass / phases, filter.inputs);
  const BoxGrid grid(tiling.grid(), kTilesPerBox, kWidestBox);
  const int64_t capacity = volume(grid.box_size());
  std::atomic<bool> finite = true;
  const auto sum = [&](const GradientPart& part, float* result) {
    const InputPoints inputs(part.inputs.count, phases, capacity, kWholeDepth);
    const PointMatrices outputs(capacity, panel);
    const PointMatrices sums(part_inputs * phases, panel);
    const OffsetTable steps = linear_offsets(capacity, inputs.tile_pitch(), kPanel);
    OffsetTable rows;
    for (int64_t row = 0; row < part.inputs.count * phases; ++row) {
      rows.push_back({InputPoints::depth_of(part.inputs.count, phases, row / phases, row % phases), row * kPanel});
    }
    for (int64_t index = 0; index < part.boxes.count; ++index) {
      const Box box = grid[part.boxes.first + index];
      tiling.transform_inputs(part.group, part.inputs, part.inputs.first, box, inputs);
      tiling.transform_output_gradients(part.group, part.outputs, box, outputs);
      for (int64_t point = 0; point < kPoints; ++point) {
        for (int64_t column = 0; column < part.outputs.count; column += kPanel) {
          multiply({inputs.at(point, 0), outputs.at(point, 0, column), sums.at(point, 0, column), rows,
                    std::span(steps).first(volume(box.size)),
                    ceil_div(std::min(kPanel, part.outputs.count - column), kLanes), index > 0});
        }
      }
    }
    if (!tiling.finish_filter_gradient(part, sums, result, panel)) finite = false;
  };
  // Every task pays for a transform of its sums, which about 64 tiles make small.
  const int64_t parts = filter.groups * ceil_div(filter.outputs, panel) * ceil_div(filter.inputs, part_inputs);
  sum_filter_gradient(filter, {panel, part_inputs, grid.count(), parts * ceil_div(volume(tiling.grid()), 64)}, sum);
  return finite;
}

}  // namespace npu::kernels::spatial
