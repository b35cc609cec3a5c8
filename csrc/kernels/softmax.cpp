#include "kernels/softmax.h"

#include "kernels/parallel.h"
#include "kernels/simd_math.h"
#include "kernels/staging.h"

namespace npu::kernels {
namespace {

// Softmax is written once, over a walk through one distribution (Row) or through a vector of them (Columns).
// `steps(begin, end, body)` calls `body(offset, step, lanes)`. `valid` replaces the lanes that would spoil a fold, and
// `across` finishes a fold so that each lane has its distribution's result.
struct Row {
  static constexpr bool kCopiesInput = false;
  int64_t length;

  int64_t step_count() const { return ceil_div(length, kLanes); }
  NPU_INLINE void steps(int64_t begin, int64_t end, auto body) const {
    const int64_t whole = std::min(end, length / kLanes);
    for (int64_t step = begin; step < whole; ++step)
      body(step * kLanes, step, std::integral_constant<int64_t, kLanes>{});
    if (whole < end) body(whole * kLanes, whole, length - (whole * kLanes));
  }
  NPU_INLINE static Vec valid(Vec x, auto lanes, float fill) { return first_lanes(x, lanes, fill); }
  NPU_INLINE static Vec across(Vec x, auto combine) { return splat(reduce_lanes(x, combine)); }
};

struct Columns {
  // Rows a multiple of 4 KiB apart evict each other from the cache.
  static constexpr bool kCopiesInput = true;
  int64_t length;
  int64_t stride;
  int64_t count;

  int64_t step_count() const { return length; }
  NPU_INLINE void steps(int64_t begin, int64_t end, auto body) const {
    for (int64_t step = begin; step < end; ++step) body(step * stride, step, count);
  }
  NPU_INLINE static Vec valid(Vec x, auto /*lanes*/, float /*fill*/) { return x; }
  NPU_INLINE static Vec across(Vec x, auto /*combine*/) { return x; }
};

NPU_INLINE void for_each_step(auto walk, auto body) { walk.steps(0, walk.step_count(), body); }

// In blocks, so that long sums stay accurate.
NPU_INLINE Vec sum_steps(auto walk, auto term) {
  constexpr int64_t kBlock = 128;
  Vec total{};
  for (int64_t begin = 0; begin < walk.step_count(); begin += kBlock) {
    Vec sum{};
    walk.steps(begin, std::min(walk.step_count(), begin + kBlock), [&](int64_t offset, int64_t step, auto lanes) {
      sum += walk.valid(term(offset, step, lanes), lanes, 0);
    });
    total += sum;
  }
  return walk.across(total, [](Vec a, Vec b) { return a + b; });
}

// The maximum skips NaN, which reaches the result through the sum.
template <class Walk, class In, class Out>
[[gnu::flatten]] void forward(Walk walk, SoftmaxKind kind, const In* input, Out* output, Vec* scratch) {
  Vec peak = splat(-kInfinity);
  for_each_step(walk, [&](int64_t offset, int64_t step, auto lanes) {
    const Vec x = load(input + offset, lanes);
    if (Walk::kCopiesInput) scratch[step] = x;
    peak = max(walk.valid(x, lanes, -kInfinity), peak);
  });
  peak = walk.across(peak, [](Vec a, Vec b) { return max(a, b); });
  if (kind == SoftmaxKind::Safe) peak = peak == -kInfinity ? Vec{} : peak;
  const auto shifted = [=](int64_t offset, int64_t step, auto lanes) {
    return (Walk::kCopiesInput ? scratch[step] : load(input + offset, lanes)) - peak;
  };
  // The other passes wait for memory and this one for arithmetic, so it fetches for them.
  const auto exponential = [=](int64_t offset, int64_t step, auto lanes) {
    if (!Walk::kCopiesInput) {
      __builtin_prefetch(input + walk.length + offset, 0, 2);
      __builtin_prefetch(output + offset, 0, 2);
    }
    return coarse_exp(shifted(offset, step, lanes));
  };
  if (kind == SoftmaxKind::Log) {
    const Vec log_sum = log(sum_steps(walk, exponential));
    return for_each_step(walk, [=](int64_t offset, int64_t step, auto lanes) {
      store(output + offset, shifted(offset, step, lanes) - log_sum, lanes);
    });
  }
  const Vec sum = sum_steps(
      walk, [=](int64_t offset, int64_t step, auto lanes) { return scratch[step] = exponential(offset, step, lanes); });
  const Vec scale = sum == 0.0F ? Vec{} : 1.0F / sum;
  for_each_step(
      walk, [=](int64_t offset, int64_t step, auto lanes) { store(output + offset, scratch[step] * scale, lanes); });
}

// Softmax: y (g - sum(g y)). Log-softmax: g - exp(y) sum(g).
template <class In, class Out>
[[gnu::flatten]] void backward(auto walk, SoftmaxKind kind, const Out* grad, const Out* output, In* grad_input) {
  if (kind == SoftmaxKind::Log) {
    const Vec sum = sum_steps(walk, [=](int64_t offset, int64_t, auto lanes) { return load(grad + offset, lanes); });
    return for_each_step(walk, [=](int64_t offset, int64_t, auto lanes) {
      store(grad_input + offset, load(grad + offset, lanes) - (coarse_exp(load(output + offset, lanes)) * sum), lanes);
    });
  }
  const Vec dot = sum_steps(walk, [=](int64_t offset, int64_t, auto lanes) {
    return load(grad + offset, lanes) * load(output + offset, lanes);
  });
  for_each_step(walk, [=](int64_t offset, int64_t, auto lanes) {
    store(grad_input + offset, load(output + offset, lanes) * (load(grad + offset, lanes) - dot), lanes);
  });
}

// Calls `body(In{}, Out{}, walk, start, scratch)` for all distributions, with a scratch vector for each step if asked.
void for_each_walk(const SoftmaxProblem& problem, bool needs_scratch, const auto& body) {
  constexpr int64_t kCost = 2;  // of an element, against one that is only streamed
  const int64_t length = problem.length;
  const int64_t inner = problem.inner;
  const int64_t strips = ceil_div(inner, kLanes);
  const int64_t steps = inner == 1 ? Row{length}.step_count() : length;
  if (length == 0) return;
  parallel_for(problem.outer * strips, grain_for(kCost * (steps + 2) * kLanes), [&](int64_t begin, int64_t end) {
    const LocalScratch<Vec> scratch(needs_scratch ? steps : 0);
    const auto run = [&](auto in, auto out) {
      for (int64_t unit = begin; unit < end; ++unit) {
        if (inner == 1) {
          body(in, out, Row{length}, unit * length, scratch.data());
        } else {
          const int64_t column = (unit % strips) * kLanes;
          body(in, out, Columns{length, inner, std::min(kLanes, inner - column)},
               ((unit / strips) * length * inner) + column, scratch.data());
        }
      }
    };
    dispatch_compute_type(problem.input_dtype,
                          [&](auto in) { problem.output_dtype == DType::Float32 ? run(in, float{}) : run(in, in); });
  });
}

}  // namespace

void softmax(const SoftmaxProblem& problem, const void* input, void* output) {
  for_each_walk(problem, problem.kind != SoftmaxKind::Log || problem.inner > 1,
                [&]<class In, class Out>(In, Out, auto walk, int64_t start, Vec* scratch) {
                  forward(walk, problem.kind, static_cast<const In*>(input) + start, static_cast<Out*>(output) + start,
                          scratch);
                });
}

void softmax_backward(const SoftmaxProblem& problem, const void* grad_output, const void* output, void* grad_input) {
  for_each_walk(problem, false, [&]<class In, class Out>(In, Out, auto walk, int64_t start, Vec*) {
    backward(walk, problem.kind, static_cast<const Out*>(grad_output) + start, static_cast<const Out*>(output) + start,
             static_cast<In*>(grad_input) + start);
  });
}

}  // namespace npu::kernels
