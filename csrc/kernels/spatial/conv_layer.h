#pragma once

// What the convolution algorithms share. Each has a forward pass and a filter gradient; an input gradient is the
// forward pass of the reversed layer.

#include <functional>
#include <optional>

#include "kernels/epilogue.h"
#include "kernels/gemm/lookahead.h"
#include "kernels/packed_weight.h"
#include "kernels/parallel.h"
#include "kernels/scratch.h"
#include "kernels/spatial/staging.h"
#include "kernels/staging.h"

namespace npu::kernels::spatial {

// `outputs` and `inputs` count one group's channels.
struct Filter {
  void* data;
  DType dtype;
  int64_t groups, group_stride;
  int64_t outputs, output_stride;
  int64_t inputs, input_stride;
  int64_t taps, tap_stride;

  // Its staged form is [input][tap][pitch], with the outputs in the lanes.
  Block block(int64_t group, Range output_range, Range input_range, int64_t pitch) const {
    const int64_t offset =
        (group * group_stride) + (output_range.first * output_stride) + (input_range.first * input_stride);
    return {.data = advance(data, dtype, offset),
            .dtype = dtype,
            .rows = input_range.count,
            .row_stride = input_stride,
            .row_pitch = taps * pitch,
            .items = taps,
            .item_stride = tap_stride,
            .item_pitch = pitch,
            .lanes = output_range.count,
            .lane_stride = output_stride};
  }

  // Over what block() would stage.
  Lookahead look_ahead(int64_t group, Range output_range, Range input_range, int64_t steps) const;
};

struct Layer {
  Image input;
  Filter filter;
  Image output;
  Sliding sliding;
  bool transposed;
  const float* bias;
  const Epilogue* epilogue = nullptr;
  PackedWeight* packed = nullptr;

  Range input_channels(int64_t group, Range range) const {
    return {(group * filter.inputs) + range.first, range.count};
  }
  Range output_channels(int64_t group, Range range) const {
    return {(group * filter.outputs) + range.first, range.count};
  }
  // In two dimensions or one.
  bool is_flat() const {
    return input.size[kDepth] == 1 && output.size[kDepth] == 1 && sliding.kernel[kDepth] == 1 &&
           sliding.padding[kDepth] == 0;
  }
  // The pixels at which the whole kernel is applied.
  int64_t positions() const { return volume(transposed ? input.size : output.size); }

  // scatter() to the output, with the bias and the epilogue.
  void write(Range channels, const Box& box, const float* staged, const Extent& staged_size, int64_t pitch) const;
};

enum FilterLayout : int64_t {
  kPanelLayout = 1,
  kDepthwiseLayout,
  kWinogradLayout,
  kWinogradTapsLayout,
  kPatchLayout,
  kTileLayout
};

// A whole filter as an algorithm reads it: the layer's packed copy, or else scratch for this call.
class StagedFilter {
 public:
  // Without `may_use_scratch`, data() is null if there is no packed copy.
  StagedFilter(const Layer& layer, const PackedWeight::Layout& layout, int64_t floats,
               const std::function<void(float*)>& fill, bool may_use_scratch = true);

  float* data() const { return scratch_ ? scratch_->data() : packed_.get(); }

 private:
  PackedWeight::Floats packed_;
  std::optional<Scratch<float>> scratch_;
};

// About 10 microseconds, which is worth waking a thread for. Costs are counted in vector multiply-adds.
constexpr int64_t kTaskCost = 32768;

// Calls `body(begin, end)` on up to `tasks` ranges. Unlike parallel_for's, they differ by one item at most, which
// matters when the items are few and long.
template <class Body>
void share_items(int64_t items, int64_t tasks, const Body& body) {
  tasks = std::clamp<int64_t>(tasks, 1, std::min<int64_t>(items, int64_t{8} * thread_count()));
  parallel_tapered(tasks, tasks > 2 ? items / tasks : 1, [&](int64_t task, Share share) {
    const auto [begin, end] = share.of(items * task / tasks, items * (task + 1) / tasks);
    if (begin < end) body(begin, end);
  });
}

// A part of the filter's gradient, summed over some of the boxes.
struct GradientPart {
  int64_t group;
  Range outputs;
  Range inputs;
  Range boxes;
};

struct GradientSplit {
  int64_t outputs;  // per part, a multiple of the lane count, and the pitch of the sums
  int64_t inputs;
  int64_t boxes;  // in all
  int64_t most_tasks;
};

// Has `sum(part, sums)` fill the staged form of each part, then adds the parts in an order fixed by the shapes alone.
void sum_filter_gradient(const Filter& filter, const GradientSplit& split,
                         const std::function<void(const GradientPart&, float*)>& sum);

void direct_forward(const Layer& layer);
void direct_filter_gradient(const Layer& layer);

// For a kernel of one pixel. These return false, having done nothing, where the direct algorithm is faster.
bool pointwise_forward(const Layer& layer);
bool pointwise_filter_gradient(const Layer& layer);

// For a plain layer in two dimensions with enough output channels. Returns false, having done nothing, for any other.
bool patches_forward(const Layer& layer);

// The same on AMX, also for a transposed layer without a stride. Returns false where that is not the fastest way, or
// declines the values, and the result must then be computed again.
bool tiles_forward(Layer& layer);

// A product per small planar image would pack the weights again for each, and leave lanes idle. With bfloat16 it can
// still win, through the CPU's own instructions. So can a forward pass on short vectors, which reads the weights in
// place.
inline int64_t least_planar_pixels(const Layer& layer, bool is_forward) {
  return layer.filter.dtype == DType::BFloat16 || (is_forward && kLanes <= 8) ? 48 : 512;
}

// For many groups of a channel or a few.
bool has_narrow_groups(const Filter& filter);
void depthwise_forward(const Layer& layer);
// For one channel to a group, and the common kernels. Returns false, having done nothing, for any other layer.
bool direct_depthwise_forward(const Layer& layer);
void depthwise_filter_gradient(const Layer& layer);

// Winograd's transforms would spread an infinity or NaN to outputs that do not depend on it. Then these return false,
// and the result must be computed again directly.
bool winograd_pays(const Layer& layer);
bool winograd_forward(const Layer& layer);
bool winograd_filter_gradient(const Layer& layer);

}  // namespace npu::kernels::spatial
