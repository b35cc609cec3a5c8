#pragma once

// The passes over the data that batch and group norm are made of, for both layouts. In the planar one a coefficient
// is a scalar for a channel's runs. With channels last it is an array with an entry for each sample and channel.

#include "kernels/norm.h"
#include "kernels/norm/sums.h"
#include "kernels/staging.h"

namespace npu::kernels::norm {

// result = (input - centre) * slope + offset + grad * grad_scale, the last term only if there is a `grad`.
template <class Coefficient>
struct Affine {
  Coefficient centre;
  Coefficient slope;
  Coefficient offset;
  Coefficient grad_scale;
};

template <class T>
struct AffineData {  // the result is apart from the others
  const T* input;
  const T* grad;
  T* result;
};

template <class T>
NPU_INLINE void apply_to_stretch(AffineData<T> data, int64_t start, int64_t length, auto coefficients_at) {
  const auto apply = [=](auto has_grad) {
    for_each_overlapping_vector(length, [=](int64_t index, auto lanes) {
      const Affine<Vec>& map = coefficients_at(index, lanes);
      Vec value = ((load(data.input + start + index, lanes) - map.centre) * map.slope) + map.offset;
      if (has_grad) value += load(data.grad + start + index, lanes) * map.grad_scale;
      store(data.result + start + index, value, lanes);
    });
  };
  data.grad == nullptr ? apply(std::false_type{}) : apply(std::true_type{});
}

template <class T>
[[gnu::flatten]] void apply_to_runs(AffineData<T> data, int64_t start, Runs runs, Affine<float> map) {
  const Affine<Vec> wide{splat(map.centre), splat(map.slope), splat(map.offset), splat(map.grad_scale)};
  for (int64_t run = 0; run < runs.count; ++run) {
    apply_to_stretch(data, start + (run * runs.stride), runs.length,
                     [&](int64_t, auto) -> const auto& { return wide; });
  }
}

// One Affine for each sample and channel.
class AffineTable {
 public:
  explicit AffineTable(int64_t size) : size_(size), values_(4 * size) {}

  void set(int64_t index, Affine<float> map) const {
    values_[index] = map.centre;
    values_[size_ + index] = map.slope;
    values_[(2 * size_) + index] = map.offset;
    values_[(3 * size_) + index] = map.grad_scale;
  }

  Affine<const float*> from(int64_t index) const {
    const float* first = values_.data() + index;
    return {first, first + size_, first + (2 * size_), first + (3 * size_)};
  }

 private:
  int64_t size_;
  LocalScratch<float> values_;
};

template <class T>
[[gnu::flatten]] void apply_to_rows(AffineData<T> data, int64_t begin, int64_t end, int64_t width,
                                    Affine<const float*> map) {
  for (int64_t row = begin; row < end; ++row) {
    apply_to_stretch(data, row * width, width, [=](int64_t index, auto lanes) {
      return Affine<Vec>{load(map.centre + index, lanes), load(map.slope + index, lanes),
                         load(map.offset + index, lanes), load(map.grad_scale + index, lanes)};
    });
  }
}

// The same where a row is one channel of `channels`.
template <class T>
[[gnu::flatten]] void apply_to_planes(AffineData<T> data, int64_t begin, int64_t end, int64_t width, int64_t channels,
                                      Affine<const float*> map) {
  for (int64_t row = begin, c = begin % channels; row < end; ++row, c = c + 1 < channels ? c + 1 : 0) {
    const Affine<Vec> wide{splat(map.centre[c]), splat(map.slope[c]), splat(map.offset[c]), splat(map.grad_scale[c])};
    apply_to_stretch(data, row * width, width, [=](int64_t, auto) { return wide; });
  }
}

// Goes through the data in memory order.
template <class T>
void apply_table(AffineData<T> data, const ChannelNormShape& shape, const AffineTable& table) {
  const int64_t width = shape.channels_last ? shape.channels : shape.length;
  const int64_t rows = shape.planes * (shape.channels_last ? shape.length : shape.channels);
  parallel_for(shape.samples * rows, grain_for(width), [&](int64_t begin, int64_t end) {
    for (int64_t sample = begin / rows; sample * rows < end; ++sample) {
      const Affine<const float*> map = table.from(sample * shape.channels);
      const int64_t first = std::max(begin, sample * rows);
      const int64_t last = std::min(end, (sample + 1) * rows);
      if (shape.channels_last) {
        apply_to_rows(data, first, last, width, map);
      } else {
        apply_to_planes(data, first, last, width, shape.channels, map);
      }
    }
  });
}

// The sums of grad and of grad * (input - centre).
template <class T>
[[gnu::flatten]] Totals sum_gradient(const T* input, const T* grad, Runs runs, float centre) {
  return sum_runs(runs, [=](VecPair& sums, int64_t offset, auto lanes) {
    const Vec g = load(grad + offset, lanes);
    sums.first += g;
    sums.second += g * (load(input + offset, lanes) - centre);
  });
}

// Adds to sums[c] and sums[width + c] what sum_gradient gives for column c or, with no `grad`, sum_deviations.
template <class T>
[[gnu::flatten]] void add_columns(const T* input, const T* grad, int64_t begin, int64_t end, int64_t width,
                                  const float* centres, float* sums) {
  constexpr int64_t kRowsInRegisters = 8;
  for (int64_t first = begin; first < end; first += kRowsInRegisters) {
    const int64_t last = std::min(end, first + kRowsInRegisters);
    for_each_vector(width, [=](int64_t column, auto lanes) {
      const Vec centre = load(centres + column, lanes);
      VecPair pair;
      for (int64_t offset = (first * width) + column; offset < last * width; offset += width) {
        const Vec deviation = load(input + offset, lanes) - centre;
        const Vec factor = grad == nullptr ? deviation : load(grad + offset, lanes);
        pair.first += factor;
        pair.second += factor * deviation;
      }
      store(sums + column, load(sums + column, lanes) + pair.first, lanes);
      store(sums + width + column, load(sums + width + column, lanes) + pair.second, lanes);
    });
  }
}

// add_columns' two sums for each sample and channel of channels-last data.
template <class T>
void sum_channels_last(const T* input, const T* grad, const ChannelNormShape& shape, const float* centres,
                       Totals* totals) {
  const int64_t width = shape.channels;
  const int64_t rows = shape.planes * shape.length;
  const Slabs slabs(rows, width);
  const int64_t stride = round_up(2 * width, 16);  // a cache line is one slab's alone
  const LocalScratch<float> partials(shape.samples * slabs.count * stride);
  parallel_for(shape.samples * slabs.count, grain_for(std::min(rows, slabs.height) * width),
               [&](int64_t begin, int64_t end) {
                 for (int64_t task = begin; task < end; ++task) {
                   const int64_t sample = task / slabs.count;
                   const int64_t first = (sample * rows) + ((task % slabs.count) * slabs.height);
                   float* sums = partials.data() + (task * stride);
                   std::fill_n(sums, 2 * width, 0.0F);
                   add_columns(input, grad, first, std::min(first + slabs.height, (sample + 1) * rows), width,
                               centres + (sample * width), sums);
                 }
               });
  for (int64_t sample = 0; sample < shape.samples; ++sample) {
    float* sums = partials.data() + (sample * slabs.count * stride);
    add_slabs(sums, slabs.count, stride, 2 * width, sums);
    for (int64_t c = 0; c < width; ++c) totals[(sample * width) + c] = {sums[c], sums[width + c]};
  }
}

}  // namespace npu::kernels::norm
