#if defined(__AVX512F__)

#include "kernels/amx/plan.h"

#include "kernels/amx/tiles.h"

namespace npu::kernels::amx {
namespace {

// Every core with AMX has 2 MiB of L2 cache.
constexpr int64_t kBlockBytes = 1700 << 10;
constexpr int64_t kSumsBytes = 600 << 10;
constexpr int64_t kDeepestBlock = 2048;
// So that the strips of a pass can be counted in 32 bits.
constexpr int64_t kMostPerPass = int64_t{1} << 15;

// Costs are in cycles.
constexpr double kThreadCost = 8000;
constexpr double kWaitingSumCost = 0.5;
constexpr double kShortRowCost = 0.1;  // for each sum, where the result is written in columns

// For each element.
double packing_cost(const Matrix& operand, const float* packed) {
  return (packed != nullptr ? 0.1 : 0.25) * pieces_of(operand.dtype);
}

}  // namespace

Plan plan_product(const GemmParams& params, int64_t threads, PackedOperands packed) {
  const int pieces = pieces_of(params.a.dtype);
  const int64_t k = round_up(params.k, kStepDepth);
  const auto m = static_cast<double>(params.m), n = static_cast<double>(params.n);
  const double left_cost = packing_cost(params.a, packed.left) * m * k;
  const double right_cost = packing_cost(params.b, packed.right) * n * k;
  const double whole_cost =
      params.batch * ((m * n * ((k * products_of(pieces) / 512.0) + 0.25)) + left_cost + right_cost);
  threads = std::clamp(static_cast<int64_t>(whole_cost / kThreadCost), int64_t{1}, threads);
  Plan best{};
  double best_cost = kInfinity;
  for (const Side side : {Side::Right, Side::Left}) {
    const int64_t lines = side == Side::Left ? params.m : params.n;
    const int64_t others = side == Side::Left ? params.n : params.m;
    for (int64_t most = 1024; most >= kSquareSide; most = most * 3 / 4 / kSquareSide * kSquareSide) {
      const int64_t block_lines = even_piece(lines, most, kSquareSide);
      most = block_lines;
      const int64_t blocks = ceil_div(lines, block_lines);
      // Two strips are in the cache too, and so is their source.
      const int64_t room = kBlockBytes / (2 * pieces * (block_lines + (3 * kSquareSide)));
      const bool is_whole = k <= std::min(room, kDeepestBlock);
      const int64_t deepest = std::min(room * 2 / 3, kDeepestBlock) / kStepDepth * kStepDepth;
      Plan plan{side, block_lines, k, kMostPerPass, kMostPerPass * kSquareSide, threads};
      if (!is_whole) {
        plan.depth = even_piece(k, deepest, kStepDepth);
        const int64_t room_for_lines = threads * kSumsBytes / (4 * block_lines);
        plan.band_lines = even_piece(others, room_for_lines, kSquareSide);
        plan.group_blocks = std::max<int64_t>(room_for_lines / plan.band_lines, 1);
      }
      // Threads that share a block each pack it. A strip is packed while the tiles work, and a block is not.
      const auto group = static_cast<double>(std::min(plan.group_blocks, blocks * params.batch));
      const double packings = ceil_div(others, plan.band_lines) * std::max(1.0, threads / group);
      const double cost = (packings * (side == Side::Left ? left_cost : right_cost) * 1.5) +
                          (blocks * (side == Side::Left ? right_cost : left_cost)) +
                          ((ceil_div(k, plan.depth) - 1) * m * n * kWaitingSumCost) +
                          (side == Side::Left ? m * n * kShortRowCost : 0);
      if (cost < best_cost) {
        best_cost = cost;
        best = plan;
      }
    }
  }
  return best;
}

}  // namespace npu::kernels::amx

#endif
