#pragma once

#include "kernels/elementwise.h"

namespace npu::kernels {

// If the passes of elementwise_in_turn begin with those of torch.optim's Adam or AdamW, runs them in registers, with
// the same results. Returns how many it ran.
size_t run_adam_passes(std::span<const ListPass> passes);

}  // namespace npu::kernels
