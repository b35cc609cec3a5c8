#include "kernels/product_list.h"

#include <vector>

#include "kernels/parallel.h"

namespace npu::kernels {

void gemm_each(std::span<const GemmParams> products) {
  // Reading an operand costs as much as a few more rows.
  const auto work_of = [](const GemmParams* each) { return (each->m + 8) * (each->n + 8) * (each->k + 8); };
  int64_t total = 0;
  for (const GemmParams& product : products) total += product.m * product.n > 0 ? work_of(&product) : 0;
  // A product that one thread takes packs its operands only once, but it must not keep the others waiting.
  constexpr int64_t kLargestTask = int64_t{1} << 25;
  constexpr int64_t kSmallestTask = int64_t{1} << 19;
  const int64_t limit = std::clamp(total / 8, kSmallestTask, kLargestTask);
  std::vector<const GemmParams*> small;
  int64_t small_work = 0;
  for (const GemmParams& product : products) {
    if (product.m * product.n == 0) continue;
    if (work_of(&product) > limit) {
      gemm(product);
    } else {
      small.push_back(&product);
      small_work += work_of(&product);
    }
  }
  if (small_work < 2 * kSmallestTask) {
    for (const GemmParams* product : small) gemm_serial(*product);
  } else {
    parallel_tasks(std::ssize(small), [&](int64_t index) { gemm_serial(*small[index]); });
  }
}

}  // namespace npu::kernels
