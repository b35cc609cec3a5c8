// Convolution as an implicit matrix product: pixels by (input channel, tap) by output channels.

#include "kernels/parallel.h"
#include "kernels/scratch.h"
#include "kernels/spatial/conv_layer.h"
#include "kernels/spatial/stencil.h"

namespace npu::kernels::spatial {
namespace {

constexpr int64_t kStagedFloats = 96 << 10;
constexpr int64_t kStepsPerPass = 576;
constexpr int64_t kLargestSharedPanels = 2 << 20;

// An odd number of vectors, so that neighbouring pixels fall in different cache sets.
int64_t pitch_for(int64_t channels) { return channels < kLanes ? channels : (ceil_div(channels, kLanes) | 1) * kLanes; }

int64_t cost_of(const Layer& layer) {
  const Filter& filter = layer.filter;
  return layer.positions() * filter.groups * ((filter.inputs * filter.taps) + kLanes) *
         ceil_div(filter.outputs, kLanes);
}

int64_t tasks_for(const Layer& layer) {
  return std::clamp<int64_t>(cost_of(layer) / kTaskCost, 1, int64_t{4} * thread_count());
}

// For each phase, and a filter staged as [channel][tap][filter_pitch].
std::vector<OffsetTable> list_taps(const Stencil& stencil, int64_t taps, int64_t channels, int64_t channel_step,
                                   int64_t input_pitch, int64_t filter_pitch) {
  std::vector<OffsetTable> tables;
  for (const auto& phase : stencil.phases()) {
    tables.push_back(phase.list_taps(channels, {channel_step, taps * filter_pitch}, {input_pitch, filter_pitch}));
  }
  return tables;
}

std::span<const Offsets> first_channels(const OffsetTable& taps, int64_t count, int64_t listed) {
  return {taps.data(), taps.size() / listed * count};
}

// Output channels in the lanes, one panel of them at a time.
class PanelConvolution {
 public:
  explicit PanelConvolution(const Layer& layer)
      : layer_(layer),
        filter_(layer.filter),
        pitch_(pitch_for(filter_.inputs)),
        panel_(even_piece(filter_.outputs, kPanel, kLanes)),
        panels_(ceil_div(filter_.outputs, panel_)),
        panel_floats_(filter_.inputs * filter_.taps * panel_),
        pass_inputs_(even_piece(filter_.inputs, kStepsPerPass / filter_.taps, 1)),
        tasks_(tasks_for(layer)),
        shares_filter_(should_share_filter()),
        stencil_(layer.sliding, layer.transposed, layer.output.size, budget()),
        taps_(list_taps(stencil_, filter_.taps, pass_inputs_, 1, pitch_, panel_)) {}

  void run() {
    const int64_t all_panels = filter_.groups * panels_;
    const auto stage_all = [&](float* target) {
      parallel_for(all_panels, grain_for(panel_floats_), [&](int64_t begin, int64_t end) {
        for (int64_t index = begin; index < end; ++index) {
          stage(filter_.block(index / panels_, outputs_of(index % panels_), {0, filter_.inputs}, panel_),
                target + (index * panel_floats_));
        }
      });
    };
    const StagedFilter whole(layer_, {kPanelLayout, panel_}, all_panels * panel_floats_, stage_all, shares_filter_);
    whole_filter_ = whole.data();
    const int64_t items = stencil_.boxes() * all_panels;
    share_items(items, tasks_, [&](int64_t begin, int64_t end) { run(begin, end); });
  }

 private:
  // With few pixels, each part of the filter is used once or twice, and is better staged into the cache just before.
  bool should_share_filter() const {
    return layer_.positions() > 512 && filter_.groups * panels_ * panel_floats_ <= kLargestSharedPanels;
  }

  BoxBudget budget() const {
    const int64_t boxes = ceil_div(tasks_, filter_.groups * (shares_filter_ ? 1 : panels_));
    const int64_t least = shares_filter_ || panels_ == 1 ? 96 : 256;
    return {pitch_, panel_, kStagedFloats, least, ceil_div(volume(layer_.output.size), boxes)};
  }

  Range outputs_of(int64_t panel) const { return piece_of(filter_.outputs, panel_, panel); }

  const float* staged_part(int64_t group, int64_t panel, Range inputs) const {
    return whole_filter_ + (((group * panels_) + panel) * panel_floats_) + (inputs.first * filter_.taps * panel_);
  }

  Lookahead part_after(int64_t group, int64_t panel, int64_t pass, int64_t steps) const {
    if (++pass * pass_inputs_ >= filter_.inputs) {
      pass = 0;
      ++panel;
    }
    if (panel == panels_ || steps == 0) return {};
    const Range inputs = piece_of(filter_.inputs, pass_inputs_, pass);
    if (whole_filter_ == nullptr) return filter_.look_ahead(group, outputs_of(panel), inputs, steps);
    return {Matrix{staged_part(group, panel, inputs)}, 1, inputs.count * filter_.taps * panel_, steps};
  }

  // An item is one panel of one group of one box.
  void run(int64_t begin, int64_t end) const {
    const Scratch<float> input(stencil_.window_pixels() * pitch_);
    const Scratch<float> output(stencil_.box_pixels() * panel_);
    const Scratch<float> own_filter(whole_filter_ != nullptr ? 0 : pass_inputs_ * filter_.taps * panel_);
    PixelTables tables(stencil_, pitch_, panel_);
    for (int64_t item = begin; item < end; ++item) {
      const int64_t panel = item % panels_;
      const int64_t group = item / panels_ % filter_.groups;
      const Box box = stencil_.output_box(item / panels_ / filter_.groups);
      const Range outputs = outputs_of(panel);
      const std::vector<OffsetTable>& pixels = tables.of(box);
      if (item == begin || panel == 0) {
        stencil_.gather_input(layer_.input, layer_.input_channels(group, {0, filter_.inputs}), box, 0, input.data(),
                              pitch_);
      }
      for (int64_t pass = 0; pass * pass_inputs_ < filter_.inputs; ++pass) {
        const Range inputs = piece_of(filter_.inputs, pass_inputs_, pass);
        const float* weights = own_filter.data();
        if (whole_filter_ != nullptr) {
          weights = staged_part(group, panel, inputs);
        } else {
          stage(filter_.block(group, outputs, inputs, panel_), own_filter.data());
        }
        const bool looks_ahead = !shares_filter_;
        Lookahead next;
        if (looks_ahead)
          next = part_after(group, panel, pass,
                            lookahead_steps(std::ssize(pixels[0]), panel_, inputs.count * filter_.taps));
        for (size_t phase = 0; phase < pixels.size(); ++phase) {
          multiply({&input[inputs.first], weights, output.data(), pixels[phase],
                    first_channels(taps_[phase], inputs.count, pass_inputs_), ceil_div(outputs.count, kLanes), pass > 0,
                    looks_ahead ? &next : nullptr});
        }
      }
      layer_.write(layer_.output_channels(group, outputs), box, output.data(), box.size, panel_);
    }
  }

  Layer layer_;
  Filter filter_;
  int64_t pitch_, panel_, panels_, panel_floats_, pass_inputs_, tasks_;
  bool shares_filter_;
  Stencil stencil_;
  std::vector<OffsetTable> taps_;
  const float* whole_filter_ = nullptr;
};

// So few output channels would leave most lanes idle. The input channels take the lanes, which are summed at the end.
bool has_few_outputs(const Filter& filter) {
  constexpr int64_t kLaneSumCost = 8;
  const int64_t cost = filter.outputs * ((ceil_div(filter.inputs, kLanes) * filter.taps) + kLaneSumCost);
  return filter.outputs <= kLanes / 2 && cost < filter.inputs * filter.taps;
}

void few_outputs_forward(const Layer& layer) {
  const Filter& filter = layer.filter;
  const int64_t vectors = ceil_div(filter.inputs, kLanes);
  const int64_t pitch = pitch_for(vectors * kLanes);
  const int64_t width = filter.outputs * kLanes;
  const int64_t group_floats = vectors * filter.taps * width;

  const Scratch<float> weights(filter.groups * group_floats);
  for_each_index({1, filter.groups, vectors, 1}, [&](const Extent& index) {
    const Range inputs = piece_of(filter.inputs, kLanes, index[2]);
    Block block = filter.block(index[1], {0, filter.outputs}, inputs, width);
    std::swap(block.rows, block.lanes);
    std::swap(block.row_stride, block.lane_stride);
    block.row_pitch = kLanes;
    stage(block, &weights[(index[1] * group_floats) + (index[2] * filter.taps * width)]);
  });

  const int64_t tasks = tasks_for(layer);
  const Stencil stencil(layer.sliding, layer.transposed, layer.output.size,
                        {pitch, width, kStagedFloats, 96, ceil_div(volume(layer.output.size), tasks)});
  const std::vector<OffsetTable> taps = list_taps(stencil, filter.taps, vectors, kLanes, pitch, width);
  const int64_t items = stencil.boxes() * filter.groups;
  share_items(items, tasks, [&](int64_t begin, int64_t end) {
    const Scratch<float> input(stencil.window_pixels() * pitch);
    const Scratch<float> sums(stencil.box_pixels() * width);
    PixelTables tables(stencil, pitch, width);
    for (int64_t item = begin; item < end; ++item) {
      const int64_t group = item % filter.groups;
      const Box box = stencil.output_box(item / filter.groups);
      const std::vector<OffsetTable>& pixels = tables.of(box);
      stencil.gather_input(layer.input, layer.input_channels(group, {0, filter.inputs}), box, 0, input.data(), pitch);
      for (size_t phase = 0; phase < pixels.size(); ++phase) {
        for (int64_t column = 0; column < width; column += kPanel) {
          multiply_lanewise({input.data(), &weights[(group * group_floats) + column], &sums[column], pixels[phase],
                             taps[phase], std::min(kPanel, width - column) / kLanes, false});
        }
      }
      for (int64_t index = 0; index < volume(box.size) * filter.outputs; ++index) {
        sums[index] = reduce_sum(load(&sums[index * kLanes]));
      }
      layer.write(layer.output_channels(group, {0, filter.outputs}), box, sums.data(), box.size, filter.outputs);
    }
  });
}

}  // namespace

void direct_forward(const Layer& layer) {
  if (has_few_outputs(layer.filter)) return few_outputs_forward(layer);
  PanelConvolution(layer).run();
}

// The same product with its tables exchanged: (input channel, tap) by pixels by output channels.
void direct_filter_gradient(const Layer& layer) {
  const Filter& filter = layer.filter;
  const int64_t part_outputs = even_piece(filter.outputs, 128, kLanes);
  const int64_t part_inputs =
      std::min(filter.inputs, even_piece(filter.inputs, std::min<int64_t>(kStepsPerPass / filter.taps, 256), kLanes));
  const int64_t pitch = pitch_for(part_inputs);
  const int64_t panel = even_piece(part_outputs, kPanel, kLanes);
  const Stencil stencil(layer.sliding, layer.transposed, layer.output.size, {pitch, panel, kStagedFloats, 64, 256});
  const std::vector<OffsetTable> taps = list_taps(stencil, filter.taps, part_inputs, 1, pitch, part_outputs);

  const int64_t most_tasks = cost_of(layer) / std::max(kTaskCost, 8 * part_inputs * filter.taps * part_outputs);
  const auto sum = [&](const GradientPart& part, float* sums) {
    const Scratch<float> input(stencil.window_pixels() * pitch);
    const Scratch<float> output(stencil.box_pixels() * panel);
    PixelTables tables(stencil, pitch, panel);
    std::fill_n(sums, part.inputs.count * filter.taps * part_outputs, 0.0F);
    for (int64_t index = 0; index < part.boxes.count; ++index) {
      const Box box = stencil.output_box(part.boxes.first + index);
      const std::vector<OffsetTable>& pixels = tables.of(box);
      const Window whole_box = Window::dense(box.size);
      stencil.gather_input(layer.input, layer.input_channels(part.group, part.inputs), box, 0, input.data(), pitch);
      for (int64_t column = 0; column < part.outputs.count; column += panel) {
        const Range outputs{part.outputs.first + column, std::min(panel, part.outputs.count - column)};
        gather(layer.output, layer.output_channels(part.group, outputs), box.origin, whole_box, 0, output.data(),
               panel);
        for (size_t phase = 0; phase < pixels.size(); ++phase) {
          multiply({input.data(), output.data(), sums + column,
                    first_channels(taps[phase], part.inputs.count, part_inputs), pixels[phase],
                    ceil_div(outputs.count, kLanes), true});
        }
      }
    }
  };
  sum_filter_gradient(filter, {part_outputs, part_inputs, stencil.boxes(), most_tasks}, sum);
}

}  // namespace npu::kernels::spatial
