#include "kernels/amx/choice.h"

#if defined(__AVX512F__)

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "kernels/amx/tiles.h"
#include "kernels/gemm/panel_product.h"

namespace npu::kernels::amx {
namespace {

std::atomic<bool> allowed = true;

// Tiles make a signal's frame about 12 KiB, so Linux refuses them while any thread has a smaller alternate signal
// stack. Python's faulthandler takes more. The permission holds for every thread, and for a fork's child.
bool obtain_tiles() {
  constexpr unsigned kTilesAndBFloat16 = (1U << 24) | (1U << 22);
  constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack
  constexpr long kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & kTilesAndBFloat16) == kTilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// Tiles do this sum about 14 times as fast as vectors, and 3 times while the core's other hardware thread is busy. A
// limit below both gives the same answer on every run, as does taking the shortest of many.
bool tiles_are_faster() {
  constexpr int64_t kDepth = 2048;
  alignas(64) const float zeros[kDepth] = {};
  alignas(64) float sums[kSquareSide * kSquareSide];
  const auto time_of = [](const auto& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::steady_clock::now() - start;
  };
  const auto on_vectors = [&] {
    kernels::multiply_plain({kSquareSide, kSquareSide, kDepth}, {zeros, 0}, {zeros, 0}, {sums, kSquareSide}, false,
                            Word::Float);
  };
  const auto on_tiles = [&] {
    Square<true, true>::clear();
    for (int64_t depth = 0; depth < kDepth; depth += kStepDepth)
      Square<true, true>::add_step<1>({zeros, 0}, {zeros, 0}, [] {});
    Square<true, true>::write(sums, kSquareSide);
  };
  const auto vectors = std::min({time_of(on_vectors), time_of(on_vectors), time_of(on_vectors)});
  const Tiles tiles;
  for (int attempt = 0; attempt < 1000; ++attempt) {
    if (3 * time_of(on_tiles) < 2 * vectors) return true;
  }
  return false;
}

}  // namespace

void allow(bool is_allowed) { allowed = is_allowed; }

bool is_used() {
  if (!allowed.load(std::memory_order_relaxed)) return false;
  static const bool is_faster = obtain_tiles() && tiles_are_faster();
  return is_faster;
}

bool suits(int64_t m, int64_t n, int64_t k, DType dtype) {
  if (m == 0 || n == 0 || k == 0) return false;
  // In the vectors' multiply-adds, for one, two and three pieces. Each sum must also be stored, and each value packed.
  constexpr double kProductCost[] = {0.08, 0.3, 0.45}, kPackingCost[] = {6, 11, 21};
  const int kind = pieces_of(dtype) - 1;
  const auto rows = static_cast<double>(round_up(m, kSide)), columns = static_cast<double>(round_up(n, kSide));
  const auto depth = static_cast<double>(round_up(k, kStepDepth));
  const double tiles =
      (rows * columns * ((depth * kProductCost[kind]) + 12)) + ((rows + columns) * depth * kPackingCost[kind]) + 8192;
  const double vectors = static_cast<double>(m + 4) * static_cast<double>(n + 4) * static_cast<double>(k + 4);
  return tiles < vectors && is_used();
}

}  // namespace npu::kernels::amx

#else

void npu::kernels::amx::allow(bool /*is_allowed*/) {}
bool npu::kernels::amx::is_used() { return false; }
bool npu::kernels::amx::suits(int64_t /*m*/, int64_t /*n*/, int64_t /*k*/, DType /*dtype*/) { return false; }

#endif
