#pragma once

// Elementary functions on Vec, inline so that they cost no call and no spilled registers. Each is within a few units
// in the last place and follows IEEE for infinities and NaN.

#include "kernels/simd.h"

namespace npu::kernels {

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
NPU_INLINE Vec polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return polynomial(x, rest...) * x + c0;
  }
}

// The same in powers of x^2, which is half as long a chain of dependent instructions.
template <class... Rest>
NPU_INLINE Vec paired_polynomial(Vec x, float c0, float c1, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return x * c1 + c0;
  } else if constexpr (sizeof...(rest) == 1) {
    return polynomial(x, c0, c1, rest...);
  } else {
    return paired_polynomial(x, rest...) * (x * x) + (x * c1 + c0);
  }
}

NPU_INLINE Vec lerp(Vec a, Vec b, Vec t) { return abs(t) < 0.5F ? a + t * (b - a) : b - (b - a) * (1.0F - t); }
NPU_INLINE Vec addcmul(Vec x, Vec a, Vec b, Vec value) { return x + value * a * b; }
NPU_INLINE Vec addcdiv(Vec x, Vec a, Vec b, Vec value) { return x + value * a / b; }

// e^x = 2^n e^r, with n the nearest integer to x / ln 2.
NPU_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves an integer in the low bits
  const IntVec underflows = x < -104.0F;
  // Underflowing lanes compute e^0 instead: a subnormal intermediate would cost a microcode assist, and masks are
  // common.
  x = underflows ? Vec{} : min(splat(89.0F), x);
  const Vec shifted = x * 1.44269504F + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = (x - n * 0.693359375F) + n * 2.12194440e-4F;  // ln 2 in two parts, the first exact when scaled
  const Vec series =
      polynomial(r, 1.0F, 1.0F, 0.499999886F, 0.166665184F, 0.0416695337F, 0.00836892181F, 0.00137514085F);
#if defined(__AVX512F__)
  const Vec result = _mm512_maskz_scalef_ps(0xffff, series, n);
#else
  // Two factors, since 2^n alone may not be a normal number.
  const auto exponent = (IntVec)((BitsVec)shifted - (BitsVec)splat(kRounder));
  const IntVec half = exponent >> 1;
  const Vec result = series * (Vec)(((BitsVec)half + 127U) << 23) * (Vec)(((BitsVec)(exponent - half) + 127U) << 23);
#endif
  return underflows ? Vec{} : result;
}

constexpr float kBiasedRounder = 0x1.8p23F + 127;  // adding it leaves an exponent's field in the low bits

// Half the work of exp(), for where the result is added to something: it is zero below 2^-126 and infinite from
// 2^127.5.
NPU_INLINE Vec coarse_exp(Vec x) {
  x = min(splat(88.8F), max(splat(-88.0F), x));
  const Vec shifted = x * 1.44269504F + kBiasedRounder;
  const Vec n = shifted - kBiasedRounder;
  const Vec r = (x - n * 0.693359375F) + n * 2.12194440e-4F;
  return paired_polynomial(r, 1.0F, 0.9999997F, 0.49999149F, 0.16667636F, 0.04189793F, 0.00829031F) *
         (Vec)((BitsVec)shifted << 23);
}

// 2^x likewise, for x <= 0.
NPU_INLINE Vec coarse_exp2(Vec x) {
  x = max(splat(-127.0F), x);
  const Vec shifted = x + kBiasedRounder;
  const Vec r = x - (shifted - kBiasedRounder);
  return paired_polynomial(r, 1.0F, 0.69314698F, 0.24022242F, 0.055507337F, 0.009671513F, 0.0013264727F) *
         (Vec)((BitsVec)shifted << 23);
}

// ln x = e ln 2 + 2 atanh(s), with x = 2^e m, m in [sqrt(1/2), sqrt(2)) and s = (m - 1) / (m + 1).
NPU_INLINE Vec log(Vec x) {
  const IntVec subnormal = x < 0x1p-126F;
  const auto bits = (BitsVec)(subnormal ? x * 0x1p23F : x);
  const IntVec exponent = (IntVec)(bits - 0x3f3504f3U) >> 23;
  const auto m = (Vec)(bits - ((BitsVec)exponent << 23));
  const Vec e = __builtin_convertvector(exponent - (subnormal & 23), Vec);
  const Vec s = (m - 1.0F) / (m + 1.0F);
  const Vec series = s * polynomial(s * s, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
  Vec result = e * 0.693359375F + (series - e * 2.12194440e-4F);
  result = x < kInfinity ? result : x;
  result = x == 0.0F ? splat(-kInfinity) : result;
  return x < 0.0F ? splat(kNaN) : result;
}

NPU_INLINE Vec sigmoid(Vec x) { return 1.0F / (1.0F + coarse_exp(-x)); }

struct HardGate {
  Vec zero{};
  Vec three = splat(3);
  Vec six = splat(6);
  Vec sixth = splat(1.0F / 6);  // 6 times it rounds to 1

  NPU_INLINE Vec operator()(Vec x) const { return min(six, max(zero, x + three)) * sixth; }
};

NPU_INLINE Vec hard_gate(Vec x) { return HardGate{}(x); }

// 1 - 2 / (e^2x + 1), which cancels near zero, where the Taylor series serves.
NPU_INLINE Vec tanh(Vec x) {
  const Vec magnitude = abs(x);
  const Vec near = magnitude * polynomial(x * x, 1.0F, -1.0F / 3, 2.0F / 15, -17.0F / 315, 62.0F / 2835,
                                          -1382.0F / 155925, 21844.0F / 6081075);
  const Vec far = 1.0F - 2.0F / (exp(magnitude + magnitude) + 1.0F);
  return copy_sign(magnitude < 0.45F ? near : far, x);
}

// erfc(x) e^(x^2) for x >= 0, as a polynomial in t = 1 / (1 + 0.4 x): a least-squares fit of the relative error.
NPU_INLINE Vec scaled_erfc(Vec x) {
  const Vec t = 1.0F / (1.0F + 0.4F * x);
  return t * polynomial(t, 0.225651004F, 0.226153314F, 0.203979319F, 0.185139336F, 0.0992812726F, 0.0595291873F,
                        0.108960778F, -0.152448382F, 0.0437542468F);
}

NPU_INLINE Vec erf(Vec x) {
  const Vec magnitude = abs(x);
  const Vec near = magnitude * polynomial(x * x, 1.12837917F, -0.37612639F, 0.11283792F, -0.02686617F, 0.00522398F,
                                          -0.00085483F, 0.00012055F);
  const Vec far = 1.0F - scaled_erfc(magnitude) * exp(-x * x);
  return copy_sign(magnitude < 0.6F ? near : far, x);
}

// The normal distribution function and density, from one exponential. Through erfc, the left tail keeps its precision.
struct Gaussian {
  Vec below;
  Vec density;
};

NPU_INLINE Gaussian gaussian(Vec x) {
  const Vec bell = exp(-0.5F * x * x);
  const Vec tail = 0.5F * bell * scaled_erfc(abs(x) * 0.70710678F);
  return {x < 0 ? tail : 1.0F - tail, bell * 0.39894228F};
}

// (1 + tanh u) / 2 = sigmoid(2u), and 2u = x (kGeluLinear + kGeluCubic x^2).
constexpr float kGeluLinear = 1.59576912F;
constexpr float kGeluCubic = kGeluLinear * 0.044715F;
NPU_INLINE Vec gelu_tanh_gate(Vec x) { return sigmoid(x * (kGeluLinear + kGeluCubic * x * x)); }

// The exponent is a minimax fit to log2 of the normal tail up to 6, and keeps falling beyond, where the tail is below
// 1e-9.
NPU_INLINE Vec gelu(Vec x) {
  const Vec tail = coarse_exp2(paired_polynomial(min(abs(x), splat(12)), -1.0F, -1.15110654F, -0.459197363F,
                                                 -0.0525189683F, 0.00706766359F, -0.000101882927F, -0.000229607043F,
                                                 6.1757145e-05F, -8.42970116e-06F, 6.21635354e-07F, -1.95801754e-08F));
  return x * (x < 0 ? tail : 1.0F - tail);
}

NPU_INLINE Vec gelu_tanh(Vec x) { return x * gelu_tanh_gate(x); }

}  // namespace npu::kernels
