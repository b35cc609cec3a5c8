// The mathematics of the elementwise operators. Arguments come in the order of ATen's schema.

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/elementwise.h"
#include "kernels/simd_math.h"

namespace npu::kernels {
namespace {

// As wide as Vec. Unsigned arithmetic wraps as PyTorch's integers do; comparisons need the sign.
constexpr int64_t kLongLanes = kLanes / 2;
using Longs = int64_t __attribute__((vector_size(kLongLanes * 8)));
using Wrapping = uint64_t __attribute__((vector_size(kLongLanes * 8)));

constexpr int64_t kInterleaved = 4;

template <class Function, size_t... kIndex>
__attribute__((flatten)) void map_reals(float* result, const TileArgument<float>* arguments, int64_t count) {
  const TileArgument<float> own[] = {arguments[kIndex]...};
  const auto compute = [&](int64_t at, auto lanes) {
    return Function{}(load(own[kIndex].data + (at & own[kIndex].mask), lanes)...);
  };
  // Several vectors at once, since one alone is a long chain of dependent instructions.
  int64_t done = 0;
  for (; done + (kInterleaved * kLanes) <= count; done += kInterleaved * kLanes) {
    Vec values[kInterleaved];
#pragma GCC unroll 4
    for (int64_t each = 0; each < kInterleaved; ++each) values[each] = compute(done + (each * kLanes), kWholeVector);
#pragma GCC unroll 4
    for (int64_t each = 0; each < kInterleaved; ++each) store(result + done + (each * kLanes), values[each]);
  }
  for (; done < count; done += kLanes) {
    const int64_t lanes = std::min(kLanes, count - done);
    store(result + done, compute(done, lanes), lanes);
  }
}

using Group = std::array<Vec, kInterleaved>;
using GroupPositions = std::array<int64_t, kInterleaved>;

// The branches on its dtype always go the same way, and spare each function a copy for every mix of dtypes.
class RowCursor {
 public:
  explicit RowCursor(const RowOperand& operand)
      : operand_(operand), step_(operand.row_stride * (operand.dtype == DType::Float32 ? 4 : 2)) {}

  void next_row() { operand_.data = static_cast<char*>(operand_.data) + step_; }

  Group read(const GroupPositions& at) const {
    return dispatch_compute_type(operand_.dtype, [&]<class T>(T) -> Group {
      const auto* row = static_cast<const T*>(operand_.data);
      if (!operand_.repeats) return {load(row + at[0]), load(row + at[1]), load(row + at[2]), load(row + at[3])};
      const Vec value = splat(to_float(*row));
      return {value, value, value, value};
    });
  }

  void write(const GroupPositions& at, const Group& values) const {
    dispatch_compute_type(operand_.dtype, [&]<class T>(T) {
#pragma GCC unroll 4
      for (int64_t each = 0; each < kInterleaved; ++each)
        store(static_cast<T*>(operand_.data) + at[each], values[each]);
    });
  }

 private:
  RowOperand operand_;
  int64_t step_;
};

// A row's last vectors overlap, since a partial one is slow. They do so only within a group, which is read before it is
// written, so the result may be an argument.
template <class Function, size_t... kIndex>
__attribute__((flatten)) void map_rows(const RowOperand* operands, Patch patch) {
  RowCursor arguments[] = {RowCursor(operands[kIndex])...};
  RowCursor result(operands[sizeof...(kIndex)]);
  for (int64_t row = 0; row < patch.rows; ++row, result.next_row(), (arguments[kIndex].next_row(), ...)) {
    for (int64_t begin = 0; begin < patch.length;) {
      GroupPositions at{begin, begin + kLanes, begin + (2 * kLanes), begin + (3 * kLanes)};
      if (const int64_t left = patch.length - begin; left < (kInterleaved + 1) * kLanes) {
        const int64_t last = left > kInterleaved * kLanes ? at[2] : patch.length - kLanes;
        at = {begin, std::min(at[1], last), std::min(at[2], last), last};
      }
      const Group given[] = {arguments[kIndex].read(at)...};
      Group values;
#pragma GCC unroll 4
      for (int64_t each = 0; each < kInterleaved; ++each) values[each] = Function{}(given[kIndex][each]...);
      result.write(at, values);
      begin = at[3] + kLanes;
    }
  }
}

template <class Function, class V, size_t... kIndex>
__attribute__((flatten)) void map_integers(int64_t* result, const TileArgument<int64_t>* arguments, int64_t count) {
  const TileArgument<int64_t> own[] = {arguments[kIndex]...};
  const auto apply = [&](int64_t at, size_t bytes) {
    const auto get = [&](const TileArgument<int64_t>& argument) {
      V lanes{};
      std::memcpy(&lanes, argument.data + (at & argument.mask), bytes);
      return lanes;
    };
    const V lanes = Function{}(get(own[kIndex])...);
    std::memcpy(result + at, &lanes, bytes);
  };
  int64_t at = 0;
  for (; at + kLongLanes <= count; at += kLongLanes) apply(at, sizeof(V));
  for (; at < count; ++at) apply(at, sizeof(int64_t));
}

template <int kArity, class Function>
constexpr ElementwiseFunction real(std::string_view name, Function /*function*/) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return ElementwiseFunction{name, kArity, map_reals<Function, kIndex...>, nullptr, map_rows<Function, kIndex...>};
  }(std::make_index_sequence<kArity>());
}

template <int kArity, class V = Longs, class Function>
constexpr ElementwiseFunction integer(std::string_view name, Function /*function*/) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return ElementwiseFunction{name, kArity, nullptr, map_integers<Function, V, kIndex...>};
  }(std::make_index_sequence<kArity>());
}

template <int kArity, class V = Longs, class Function>
constexpr ElementwiseFunction both(std::string_view name, Function function) {
  ElementwiseFunction result = real<kArity>(name, function);
  result.integer = integer<kArity, V>(name, function).integer;
  return result;
}

// A comparison's result as 0 and 1, in the type that was compared.
template <class Mask>
NPU_INLINE auto truth(Mask mask) {
  if constexpr (sizeof mask[0] == sizeof(float)) {
    return mask != 0 ? splat(1) : Vec{};
  } else {
    return (Longs)(mask & 1);
  }
}

NPU_INLINE Longs maximum(Longs a, Longs b) { return a > b ? a : b; }
NPU_INLINE Longs minimum(Longs a, Longs b) { return a < b ? a : b; }
NPU_INLINE Longs abs(Longs x) { return x < 0 ? (Longs)(-(Wrapping)x) : x; }
using kernels::abs;
using kernels::maximum;
using kernels::minimum;

// Kahan's corrections: the rounding error of u cancels between numerator and denominator.
NPU_INLINE Vec log1p(Vec x) {
  const Vec u = 1.0F + x;
  return ((u == 1.0F) | (x == kInfinity)) != 0 ? x : log(u) * (x / (u - 1.0F));
}

NPU_INLINE Vec expm1(Vec x) {
  const Vec near = x * polynomial(x, 1.0F, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040);
  return abs(x) < 0.35F ? near : exp(x) - 1.0F;
}

// tanh(softplus x) = n / (n + 2), with n = e^x (e^x + 2).
NPU_INLINE Vec mish_gate(Vec x) {
  const Vec e = exp(min(splat(20), x));
  const Vec n = e * (e + 2.0F);
  return n / (n + 2.0F);
}

// To the nearest integer, ties to even, between bounds below 2^22. NaN becomes zero.
NPU_INLINE Vec round_within(Vec x, Vec low, Vec high) {
  constexpr float kNoFraction = 0x1.8p23F;
  return is_nan(x) != 0 ? Vec{} : (min(max(x, low), high) + kNoFraction) - kNoFraction;
}

// sin(x + quarter_turns * pi / 2). The nearest multiple of pi / 2 is taken off in float64, in two parts.
template <int kQuarterTurns>
[[gnu::noinline]] Vec sine(Vec x) {
  using Doubles = double __attribute__((vector_size(kLanes * 8)));
  constexpr float kNoFraction = 0x1.8p23F;
  constexpr float kLargest = 0x1p20F;
  const Vec shifted = x * 0.636619772F + kNoFraction;
  const Doubles n = __builtin_convertvector(shifted - kNoFraction, Doubles);
  const Vec r = __builtin_convertvector(
      (__builtin_convertvector(x, Doubles) - n * 0x1.921fb544p0) - n * 0x1.0b4611a626331p-34, Vec);
  const Vec odd = r * polynomial(r * r, 1.0F, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880);
  const Vec even = polynomial(r * r, 1.0F, -1.0F / 2, 1.0F / 24, -1.0F / 720, 1.0F / 40320, -1.0F / 3628800);
  const BitsVec quadrant = (BitsVec)shifted + kQuarterTurns;
  auto result = (Vec)((BitsVec)((quadrant & 1) != 0 ? even : odd) ^ ((quadrant & 2) << 30));
  if (!(reduce_max(abs(x)) <= kLargest)) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (std::abs(x[lane]) > kLargest) result[lane] = kQuarterTurns == 0 ? std::sin(x[lane]) : std::cos(x[lane]);
    }
  }
  return result;
}

constexpr ElementwiseFunction kFunctions[] = {
    // Arithmetic
    both<1>("identity", [](auto x) { return x; }),
    both<3, Wrapping>("add", [](auto a, auto b, auto alpha) { return a + alpha * b; }),
    both<3, Wrapping>("sub", [](auto a, auto b, auto alpha) { return a - alpha * b; }),
    both<3, Wrapping>("rsub", [](auto a, auto b, auto alpha) { return b - alpha * a; }),
    both<2, Wrapping>("mul", [](auto a, auto b) { return a * b; }),
    both<1, Wrapping>("neg", [](auto x) { return -x; }),
    both<1>("abs", [](auto x) { return abs(x); }),
    both<1>("sign", [](auto x) { return truth(x > 0) - truth(x < 0); }),
    real<2>("div", [](Vec a, Vec b) { return a / b; }),
    real<1>("reciprocal", [](Vec x) { return 1.0F / x; }),
    real<4>("addcmul", [](Vec x, Vec a, Vec b, Vec value) { return addcmul(x, a, b, value); }),
    real<4>("addcdiv", [](Vec x, Vec a, Vec b, Vec value) { return addcdiv(x, a, b, value); }),
    real<3>("lerp", [](Vec a, Vec b, Vec t) { return lerp(a, b, t); }),
    real<1>("square", [](Vec x) { return x * x; }),
    real<1>("cube", [](Vec x) { return x * x * x; }),
    real<1>("reciprocal_square", [](Vec x) { return 1.0F / (x * x); }),
    real<1>("sqrt", [](Vec x) { return sqrt(x); }),
    real<1>("rsqrt", [](Vec x) { return 1.0F / sqrt(x); }),
    real<1>("exp", [](Vec x) { return exp(x); }),
    real<1>("expm1", [](Vec x) { return expm1(x); }),
    real<1>("log", [](Vec x) { return log(x); }),
    real<1>("log1p", [](Vec x) { return log1p(x); }),
    real<1>("sin", [](Vec x) { return sine<0>(x); }),
    real<1>("cos", [](Vec x) { return sine<1>(x); }),
    real<1>("erf", [](Vec x) { return erf(x); }),
    // Each pair of neighbours (a, b) becomes (-b, a). The loop's innermost size must be even.
    real<1>("turn_pairs",
            [](Vec x) { return (lane_indices() & 1) != 0 ? exchange_lanes(x, 1) : -exchange_lanes(x, 1); }),
    real<3>("round_within", [](Vec x, Vec low, Vec high) { return round_within(x, low, high); }),

    // Comparison and selection
    both<2>("eq", [](auto a, auto b) { return truth(a == b); }),
    both<2>("ne", [](auto a, auto b) { return truth(a != b); }),
    both<2>("lt", [](auto a, auto b) { return truth(a < b); }),
    both<2>("le", [](auto a, auto b) { return truth(a <= b); }),
    both<2>("gt", [](auto a, auto b) { return truth(a > b); }),
    both<2>("ge", [](auto a, auto b) { return truth(a >= b); }),
    real<1>("isnan", [](Vec x) { return truth(is_nan(x)); }),
    both<1>("logical_not", [](auto x) { return truth(x == 0); }),
    both<2>("logical_and", [](auto a, auto b) { return truth((a != 0) & (b != 0)); }),
    both<2>("logical_or", [](auto a, auto b) { return truth((a != 0) | (b != 0)); }),
    both<2>("logical_xor", [](auto a, auto b) { return truth((a != 0) ^ (b != 0)); }),
    integer<1>("bitwise_not", [](Longs x) { return ~x; }),
    integer<2>("bitwise_and", [](Longs a, Longs b) { return a & b; }),
    integer<2>("bitwise_or", [](Longs a, Longs b) { return a | b; }),
    integer<2>("bitwise_xor", [](Longs a, Longs b) { return a ^ b; }),
    both<2>("maximum", [](auto a, auto b) { return maximum(a, b); }),
    both<2>("minimum", [](auto a, auto b) { return minimum(a, b); }),
    both<3>("clamp", [](auto x, auto low, auto high) { return minimum(maximum(x, low), high); }),
    both<3>("where", [](auto condition, auto a, auto b) { return condition != 0 ? a : b; }),
    both<3>("masked_fill", [](auto x, auto mask, auto value) { return mask != 0 ? value : x; }),

    // Activations
    real<1>("relu", [](Vec x) { return max(Vec{}, x); }),
    real<3>("threshold_backward", [](Vec grad, Vec x, Vec threshold) { return x <= threshold ? Vec{} : grad; }),
    real<4>("hardtanh_backward",
            [](Vec grad, Vec x, Vec low, Vec high) { return ((x <= low) | (x >= high)) != 0 ? Vec{} : grad; }),
    real<2>("leaky_relu", [](Vec x, Vec slope) { return x > 0 ? x : x * slope; }),
    real<3>("leaky_relu_backward", [](Vec grad, Vec x, Vec slope) { return x > 0 ? grad : grad * slope; }),
    real<1>("sigmoid", [](Vec x) { return sigmoid(x); }),
    real<2>("sigmoid_backward", [](Vec grad, Vec y) { return grad * (1.0F - y) * y; }),
    real<1>("tanh", [](Vec x) { return tanh(x); }),
    real<2>("tanh_backward", [](Vec grad, Vec y) { return grad * (1.0F - y * y); }),
    real<1>("silu", [](Vec x) { return x / (1.0F + coarse_exp(-x)); }),
    real<2>("silu_backward",
            [](Vec grad, Vec x) {
              const Vec gate = sigmoid(x);
              return grad * gate * (1.0F + x * (1.0F - gate));
            }),
    real<1>("gelu", [](Vec x) { return gelu(x); }),
    real<2>("gelu_backward",
            [](Vec grad, Vec x) {
              const auto [below, density] = gaussian(x);
              return grad * (below + x * density);
            }),
    real<1>("gelu_tanh", [](Vec x) { return gelu_tanh(x); }),
    real<2>("gelu_tanh_backward",
            [](Vec grad, Vec x) {
              const Vec gate = gelu_tanh_gate(x);
              return grad * gate * (1.0F + x * (1.0F - gate) * (kGeluLinear + 3 * kGeluCubic * x * x));
            }),
    real<1>("hardsigmoid", [](Vec x) { return hard_gate(x); }),
    real<2>("hardsigmoid_backward", [](Vec grad, Vec x) { return abs(x) < 3.0F ? grad / 6.0F : Vec{}; }),
    real<1>("hardswish", [](Vec x) { return x * hard_gate(x); }),
    real<2>("hardswish_backward",
            [](Vec grad, Vec x) { return x <= -3.0F ? Vec{} : grad * (x < 3.0F ? x / 3.0F + 0.5F : splat(1)); }),
    real<4>("elu", [](Vec x, Vec alpha, Vec scale,
                      Vec input_scale) { return x > 0 ? x * scale : expm1(x * input_scale) * (alpha * scale); }),
    real<6>("elu_backward",
            [](Vec grad, Vec alpha, Vec scale, Vec input_scale, Vec is_result, Vec x) {
              const Vec left = is_result != 0 ? x + alpha * scale : alpha * scale * exp(x * input_scale);
              return grad * (x <= 0 ? left * input_scale : scale);
            }),
    real<3>("softplus",
            [](Vec x, Vec beta, Vec threshold) { return x * beta > threshold ? x : log1p(exp(x * beta)) / beta; }),
    real<4>("softplus_backward", [](Vec grad, Vec x, Vec beta,
                                    Vec threshold) { return x * beta > threshold ? grad : grad * sigmoid(x * beta); }),
    real<1>("mish", [](Vec x) { return x * mish_gate(x); }),
    real<2>("mish_backward",
            [](Vec grad, Vec x) {
              const Vec gate = mish_gate(x);
              return grad * (gate + x * sigmoid(x) * (1.0F - gate * gate));
            }),
};

}  // namespace

const ElementwiseFunction* find_elementwise(std::string_view name) {
  const auto* found = std::ranges::find(kFunctions, name, &ElementwiseFunction::name);
  return found != std::end(kFunctions) ? found : nullptr;
}

}  // namespace npu::kernels
