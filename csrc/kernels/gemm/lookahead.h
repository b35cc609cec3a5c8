#pragma once

#include "kernels/gemm.h"
#include "kernels/simd.h"

namespace npu::kernels {

// The multiply-adds of this many steps of depth make one step of a Lookahead.
constexpr int64_t kLookaheadDepth = 32;

// Brings a matrix into the L2 cache, a few cache lines at a time and in address order, while other work goes on.
// The hardware only keeps up with long runs, and a block of a matrix is many short ones.
class Lookahead {
 public:
  Lookahead() = default;

  // Covers matrix[rows, columns] in `steps` calls of step().
  Lookahead(const Matrix& matrix, int64_t rows, int64_t columns, int64_t steps) {
    const bool by_rows = matrix.column_stride == 1;
    if (rows <= 0 || columns <= 0 || (!by_rows && matrix.row_stride != 1)) return;
    const int64_t size = size_of(matrix.dtype);
    const auto start = reinterpret_cast<uintptr_t>(matrix.data);
    runs_ = by_rows ? rows : columns;
    run_bytes_ = (by_rows ? columns : rows) * size;
    stride_ = (by_rows ? matrix.row_stride : matrix.column_stride) * size;
    if (stride_ == run_bytes_) {
      run_bytes_ *= runs_;
      runs_ = 1;
    }
    next_ = start & ~(kLine - 1);
    run_end_ = start + run_bytes_;
    const bool straddles = (start | stride_) % kLine != 0;
    lines_per_step_ = ceil_div(runs_ * (ceil_div(run_bytes_, kLine) + (straddles ? 1 : 0)), steps);
  }

  NPU_INLINE void step() {
    uintptr_t next = next_;
    for (int64_t lines = lines_per_step_; lines > 0; --lines) {
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);  // NOLINT(performance-no-int-to-ptr)
      next += kLine;
      if (next >= run_end_) [[unlikely]] {
        if (--runs_ == 0) {
          lines_per_step_ = 0;
          return;
        }
        run_end_ += stride_;
        next = (run_end_ - run_bytes_) & ~(kLine - 1);
      }
    }
    next_ = next;
  }

 private:
  static constexpr uintptr_t kLine = 64;
  uintptr_t run_end_ = 0;
  uintptr_t next_ = 0;
  int64_t runs_ = 0;
  int64_t run_bytes_ = 0;
  int64_t stride_ = 0;
  int64_t lines_per_step_ = 0;
};

}  // namespace npu::kernels
