#pragma once

#include <utility>

#include "kernels/simd.h"

namespace npu::kernels {

// Lane l of the result is lane Pick(l) of a followed by b.
template <auto Pick>
NPU_INLINE Vec shuffle_pair(Vec a, Vec b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(a, b, Pick(Lane)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

NPU_INLINE Vec even_lanes(Vec low, Vec high) {
  return shuffle_pair<[](int lane) { return 2 * lane; }>(low, high);
}
NPU_INLINE Vec odd_lanes(Vec low, Vec high) {
  return shuffle_pair<[](int lane) { return (2 * lane) + 1; }>(low, high);
}

// Swaps the odd runs of `Run` lanes in a with the even runs in b.
template <int Run>
NPU_INLINE void exchange_runs(Vec& a, Vec& b) {
  const Vec even = shuffle_pair<[](int lane) { return (lane & Run) != 0 ? kLanes + lane - Run : lane; }>(a, b);
  b = shuffle_pair<[](int lane) { return (lane & Run) != 0 ? kLanes + lane : lane + Run; }>(a, b);
  a = even;
}

// Interleaves a and b within each four lanes: a gets the low halves and b the high ones.
NPU_INLINE void interleave(Vec& a, Vec& b) {
  constexpr auto kLow = [](int lane) { return (lane & ~3) + ((lane & 3) / 2) + ((lane & 1) * kLanes); };
  constexpr auto kHigh = [](int lane) { return (lane & ~3) + 2 + ((lane & 3) / 2) + ((lane & 1) * kLanes); };
  const Vec low = shuffle_pair<kLow>(a, b);
  b = shuffle_pair<kHigh>(a, b);
  a = low;
}

// The sums of four vectors' lanes, in the first four lanes. V is Vec or a vector of integers.
template <class V>
NPU_INLINE V sum_each(V first, V second, V third, V fourth) {
  const auto add = [](Vec x, Vec y) { return (Vec)((V)x + (V)y); };
  auto a = (Vec)first, b = (Vec)second, c = (Vec)third, d = (Vec)fourth;
  interleave(a, b);
  interleave(c, d);
  a = add(a, b);
  c = add(c, d);
  exchange_runs<2>(a, c);
  a = add(a, c);
  if constexpr (kLanes > 8) a = add(a, shuffle_pair<[](int lane) { return lane ^ 8; }>(a, a));
  if constexpr (kLanes > 4) a = add(a, shuffle_pair<[](int lane) { return lane ^ 4; }>(a, a));
  return (V)a;
}

// Transposes kLanes by kLanes words in registers: 4 by 4 blocks first, where shuffles are cheapest, then the blocks.
template <int Run = 4>
NPU_INLINE void transpose_square(Vec (&rows)[kLanes]) {
  if constexpr (Run == 4) {
#pragma GCC unroll 4
    for (int row = 0; row < kLanes; row += 4) {
      interleave(rows[row], rows[row + 1]);
      interleave(rows[row + 2], rows[row + 3]);
      exchange_runs<2>(rows[row], rows[row + 2]);
      exchange_runs<2>(rows[row + 1], rows[row + 3]);
      std::swap(rows[row + 1], rows[row + 2]);
    }
  }
  if constexpr (Run < kLanes) {
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      if ((row & Run) == 0) exchange_runs<Run>(rows[row], rows[row + Run]);
    }
    transpose_square<Run * 2>(rows);
  }
}

}  // namespace npu::kernels
