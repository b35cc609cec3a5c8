#pragma once

// How a product is cut. A thread packs a block of one operand, which stays in its L2 cache, and then packs the other
// operand 32 lines at a time and runs each such strip past the block.

#include "kernels/amx/amx.h"

namespace npu::kernels::amx {

struct Plan {
  Side resident;
  int64_t block_lines;
  int64_t depth;  // of a block
  // Sums wait in memory from one depth to the next, for so many blocks and so many lines of the other operand at a
  // time.
  int64_t group_blocks;
  int64_t band_lines;
  int64_t threads;
};

Plan plan_product(const GemmParams& params, int64_t threads, PackedOperands packed);

}  // namespace npu::kernels::amx
