// Prints the vectors' float32 GFLOP/s, the memory read bandwidth in GB/s, and AMX's bfloat16 GFLOP/s or zero, on as
// many threads as the argument says.

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#if defined(__AMX_BF16__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vec = float __attribute__((vector_size(kLanes * 4)));

constexpr int kChains = 12;  // enough independent sums to hide the latency of a multiply-add
constexpr long kRounds = 20'000'000;
constexpr long kFloats = 64L << 20;

volatile float sink = 0.5F;

void multiply_add() {
  const Vec factor = Vec{} + sink;
  Vec sums[kChains];
  for (Vec& sum : sums) sum = Vec{} + sink;
  for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vec& sum : sums) sum = sum * factor + factor;
  }
  for (const Vec& sum : sums) sink = sum[0] * 0 + 0.5F;
}

// Four places at once, as a matrix-vector product reads them.
void read(std::span<const Vec> data) {
  const size_t quarter = data.size() / 4;
  Vec sum{};
  for (size_t at = 0; at < quarter; ++at) {
    sum += (data[at] + data[at + quarter]) + (data[at + (2 * quarter)] + data[at + (3 * quarter)]);
  }
  for (int lane = 0; lane < kLanes; ++lane) sink = sum[lane];
}

template <class Work>
double best_seconds(int threads, const Work& work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 40; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::jthread> team(threads);
    for (int index = 0; index < threads; ++index) team[index] = std::jthread(work, index);
    team.clear();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

double tile_gigaflops([[maybe_unused]] int threads) {
#if defined(__AMX_BF16__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18, kTileRounds = kRounds / 20;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return 0;
  const double seconds = best_seconds(threads, [](int) {
    alignas(64) static const struct {
      unsigned char palette[16];
      unsigned short row_bytes[16];
      unsigned char rows[16];
    } kShapes{{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&kShapes);
    for (long round = 0; round < kTileRounds; ++round) {
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_release();
  });
  return 2e-9 * threads * kTileRounds * 4 * 16 * 16 * 32 / seconds;
#else
  return 0;
#endif
}

}  // namespace

int main(int count, char** arguments) {
  const int threads = count > 1 ? std::stoi(arguments[1]) : 1;
  const double arithmetic = best_seconds(threads, [](int) { multiply_add(); });
  // On huge pages, as the device's memory is.
  constexpr long kVectors = kFloats / kLanes;
  const size_t bytes = sizeof(Vec) * kVectors * threads;
  auto* data = static_cast<Vec*>(std::aligned_alloc(size_t{2} << 20, bytes));
  madvise(data, bytes, MADV_HUGEPAGE);
  std::fill_n(data, kVectors * threads, Vec{});
  const double reading = best_seconds(threads, [&](int index) { read({data + (index * kVectors), kVectors}); });
  std::free(data);
  std::printf("%f %f %f\n", 2e-9 * threads * kRounds * kChains * kLanes / arithmetic,
              4e-9 * threads * kFloats / reading, tile_gigaflops(threads));
}
