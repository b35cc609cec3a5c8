#include "kernels/norm.h"
#include "kernels/norm/sums.h"
#include "kernels/staging.h"

namespace npu::kernels {
namespace norm {
namespace {

template <class T>
void normalise_row(const T* input, T* output, int64_t width, float mean, float rstd, const float* weight,
                   const float* bias) {
  for_each_vector(width, [=](int64_t index, auto lanes) {
    const Vec normal = (load(input + index, lanes) - mean) * rstd;
    store(output + index, (normal * load(weight + index, lanes)) + load(bias + index, lanes), lanes);
  });
}

// A row's statistics end in a long chain of dependent steps, which overlaps with the next row's in a batch.
template <class T>
[[gnu::flatten]] void normalise_batch(const NormForward& params, const T* input, int64_t first, int64_t last,
                                      int64_t width, const float* weight, const float* bias) {
  for (int64_t row = first; row < last; ++row) {
    if (params.mean == nullptr) {
      const double squares = sum_deviations(input + (row * width), {width}, 0).second;
      params.rstd[row] = reciprocal_deviation(squares / static_cast<double>(width), params.epsilon);
    } else {
      const Moments moments = moments_of(input + (row * width), {width});
      params.mean[row] = static_cast<float>(moments.mean);
      params.rstd[row] = reciprocal_deviation(moments.variance, params.epsilon);
    }
  }
  for (int64_t row = first; row < last; ++row) {
    normalise_row(input + (row * width), static_cast<T*>(params.output) + (row * width), width,
                  params.mean == nullptr ? 0 : params.mean[row], params.rstd[row], weight, bias);
  }
}

template <class T>
[[gnu::flatten]] void add_elements(const T* a, const T* b, T* sum, int64_t begin, int64_t end) {
  for_each_vector(end - begin, [=](int64_t index, auto lanes) {
    store(sum + begin + index, load(a + begin + index, lanes) + load(b + begin + index, lanes), lanes);
  });
}

template <class T>
void forward(const NormForward& params, int64_t rows, int64_t width, const RowNormExtras& extras) {
  const FloatParameter given_weight(params.weight, width, 1);
  const LocalScratch<float> raised(extras.adds_one_to_weight ? width : 0);
  const float* weight = extras.adds_one_to_weight ? raised.data() : given_weight.data();
  if (extras.adds_one_to_weight) {
    std::transform(given_weight.data(), given_weight.data() + width, raised.data(),
                   [](float each) { return each + 1; });
  }
  const FloatParameter bias(params.bias, width, -0.0F);  // adding it keeps the sign of a zero
  const int64_t batch = std::clamp<int64_t>(2048 / width, 1, 8);
  parallel_for(rows, grain_for(width), [&](int64_t begin, int64_t end) {
    const T* input = static_cast<const T*>(extras.addend == nullptr ? params.input : extras.sum);
    for (int64_t first = begin; first < end; first += batch) {
      const int64_t last = std::min(end, first + batch);
      if (extras.addend != nullptr) {
        add_elements(static_cast<const T*>(params.input), static_cast<const T*>(extras.addend),
                     static_cast<T*>(extras.sum), first * width, last * width);
      }
      normalise_batch(params, input, first, last, width, weight, bias.data());
    }
  });
}

template <class T>
struct RowGradient {
  const T* grad_output;
  const T* input;
  const float* weight;
  int64_t width;
  float mean;
  float rstd;

  NPU_INLINE Vec normal(int64_t index, auto lanes) const {
    return first_lanes((load(input + index, lanes) - mean) * rstd, lanes, 0);
  }
};

// With g = grad_output * weight and y the normalised input: grad_input = rstd (g - E[g] - y E[g y]).
// RMS norm has no E[g].
struct RowMeans {
  float shift;
  float slope;
};

template <class T>
[[gnu::flatten]] RowMeans row_means(const RowGradient<T> row, bool centred) {
  const Totals totals = sum_runs({row.width}, [=](VecPair& sums, int64_t index, auto lanes) {
    const Vec g = load(row.grad_output + index, lanes) * load(row.weight + index, lanes);
    sums.first += g;
    sums.second += g * row.normal(index, lanes);
  });
  const auto width = static_cast<float>(row.width);
  return {centred ? static_cast<float>(totals.first) / width : 0, static_cast<float>(totals.second) / width};
}

// `sums` holds those for the weight and then those for the bias, each `padded` to whole vectors, if that is not zero.
template <class T>
[[gnu::flatten]] void finish_row(const RowGradient<T> row, RowMeans means, T* grad_input, float* sums, int64_t padded) {
  for_each_vector(row.width, [=](int64_t index, auto lanes) {
    const Vec grad = load(row.grad_output + index, lanes);
    const Vec normal = row.normal(index, lanes);
    // The next row's reads overlap with this one's writes.
    __builtin_prefetch(row.grad_output + row.width + index);
    __builtin_prefetch(row.input + row.width + index);
    if (padded != 0) {
      store(sums + index, load(sums + index) + (grad * normal));
      store(sums + padded + index, load(sums + padded + index) + grad);
    }
    if (grad_input == nullptr) return;
    const Vec g = grad * load(row.weight + index, lanes);
    store(grad_input + index, (g - means.shift - (normal * means.slope)) * row.rstd, lanes);
  });
}

template <class T>
void backward(const NormBackward& params, int64_t rows, int64_t width) {
  const FloatParameter weight(params.weight, width, 1);
  const FloatParameter mean(params.mean, rows, 0);
  const FloatParameter rstd(params.rstd, rows, 1);
  const bool has_parameters = params.grad_weight.data != nullptr || params.grad_bias.data != nullptr;
  const Slabs slabs(rows, width);
  const int64_t padded = has_parameters ? round_up(width, kLanes) : 0;
  const LocalScratch<float> partials(std::max<int64_t>(slabs.count, 1) * 2 * padded);
  parallel_tasks(slabs.count, [&](int64_t slab) {
    float* sums = partials.data() + (slab * 2 * padded);
    std::fill_n(sums, 2 * padded, 0.0F);
    for (int64_t row = slab * slabs.height; row < std::min(rows, (slab + 1) * slabs.height); ++row) {
      const RowGradient<T> gradient{static_cast<const T*>(params.grad_output) + (row * width),
                                    static_cast<const T*>(params.input) + (row * width),
                                    weight.data(),
                                    width,
                                    mean[row],
                                    rstd[row]};
      T* grad_input = params.grad_input == nullptr ? nullptr : static_cast<T*>(params.grad_input) + (row * width);
      const RowMeans means = grad_input == nullptr ? RowMeans{} : row_means(gradient, params.mean.data != nullptr);
      finish_row(gradient, means, grad_input, sums, padded);
    }
  });
  add_slabs(partials.data(), slabs.count, 2 * padded, 2 * padded, partials.data());
  write_floats(partials.data(), width, params.grad_weight);
  write_floats(partials.data() + padded, width, params.grad_bias);
}

}  // namespace
}  // namespace norm

void row_norm(const NormForward& params, int64_t rows, int64_t width, const RowNormExtras& extras) {
  if (width == 0) return;
  dispatch_compute_type(params.dtype, [&]<class T>(T) { norm::forward<T>(params, rows, width, extras); });
}

void row_norm_backward(const NormBackward& params, int64_t rows, int64_t width) {
  dispatch_compute_type(params.dtype, [&]<class T>(T) { norm::backward<T>(params, rows, width); });
}

}  // namespace npu::kernels
