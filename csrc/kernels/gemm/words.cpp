// Chooses between float32 words and bfloat16 pairs.

#include <algorithm>
#include <chrono>

#include "kernels/gemm/panel_product.h"

namespace npu::kernels {
namespace {

#if defined(__AVX512F__)
// The shortest of many runs, which a busy machine does not move.
template <Word kWord>
std::chrono::nanoseconds time_of_tile() {
  constexpr int64_t kDepth = 256;
  alignas(64) const float zeros[kDepth] = {};
  alignas(64) float sums[kTileRows * kTileColumns];
  auto shortest = std::chrono::nanoseconds::max();
  for (int attempt = 0; attempt < 200; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    multiply_panels({kTileRows, kTileColumns, kDepth, zeros, 0, zeros, 0, sums, kTileColumns, kTileColumns, 0}, kWord);
    shortest = std::min<std::chrono::nanoseconds>(shortest, std::chrono::steady_clock::now() - start);
  }
  return shortest;
}

// A word of pairs is twice the work. Cores take about 1 or about 2 times as long for it, so a limit between the two
// gives the same answer on every run.
bool pairs_are_faster() {
  if (!__builtin_cpu_supports("avx512bf16")) return false;
  auto floats = time_of_tile<Word::Float>();
  auto pairs = time_of_tile<Word::BFloat16Pair>();
  floats = std::min(floats, time_of_tile<Word::Float>());  // again, now that the wide units are awake
  pairs = std::min(pairs, time_of_tile<Word::BFloat16Pair>());
  return 2 * pairs < 3 * floats;
}
#endif

}  // namespace

Word word_for([[maybe_unused]] DType a, [[maybe_unused]] DType b) {
#if defined(__AVX512F__)
  if (a == DType::BFloat16 && b == DType::BFloat16) {
    static const Word word = pairs_are_faster() ? Word::BFloat16Pair : Word::Float;
    return word;
  }
#endif
  return Word::Float;
}

Word plain_word_for(DType a, DType b) {
  return a == DType::BFloat16 && b == DType::BFloat16 && amx::is_used() ? Word::BFloat16Pair : word_for(a, b);
}

}  // namespace npu::kernels
