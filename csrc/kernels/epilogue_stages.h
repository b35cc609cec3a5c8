#pragma once

// Only files in csrc/kernels may include this.

#include <optional>

#include "kernels/epilogue.h"
#include "kernels/simd_math.h"

namespace npu::kernels {

// The cheap stages of an Epilogue, for float32 sums that are still in registers with the channels in their lanes.
class EpilogueStages {
 public:
  // Empty if there is no epilogue, or its result is not of that kind.
  static std::optional<EpilogueStages> of(const Epilogue* epilogue) {
    if (epilogue == nullptr || epilogue->dtype != DType::Float32 || epilogue->plane != 1) return std::nullopt;
    return EpilogueStages(*epilogue);
  }

  // What is left to apply to the stored sums, or null.
  const Epilogue* rest() const { return rest_.activation != nullptr ? &rest_ : nullptr; }

  // Null if there is none.
  const float* residual_at(const float* result) const {
    return whole_.residual != nullptr ? static_cast<const float*>(whole_.residual_at(result)) : nullptr;
  }

  // To the first `rows` rows of sums, which belong at `result`, from this channel on.
  template <int Rows, int Vectors>
  NPU_INLINE void apply(Vec (&sums)[Rows][Vectors], const float* result, int64_t channel, int64_t rows = Rows) const {
    const auto for_each_sum = [&](const auto& body) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) {
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) body(sums[row][vector], row, vector * kLanes);
      }
    };
    if (whole_.slope != nullptr) {
      for_each_sum([&](Vec& x, int, int64_t lane) __attribute__((always_inline)) {
        x = ((x - load(whole_.centre + channel + lane)) * load(whole_.slope + channel + lane)) +
            load(whole_.offset + channel + lane);
      });
    }
    if (const float* residual = residual_at(result)) {
      for_each_sum([&](Vec& x, int row, int64_t lane) __attribute__((always_inline)) {
        if (row < rows) x += load(residual + (row * whole_.channels) + lane);
      });
    }
    if (activation_ == Activation::Clamp) {
      const Vec low = splat(low_);
      const Vec high = splat(high_);
      for_each_sum([&](Vec& x, int, int64_t) __attribute__((always_inline)) { x = min(high, max(low, x)); });
    } else if (activation_ == Activation::HardSwish) {
      for_each_sum([&](Vec& x, int, int64_t) __attribute__((always_inline)) { x *= gate_(x); });
    }
  }

 private:
  enum class Activation : uint8_t { None, Clamp, HardSwish };

  explicit EpilogueStages(const Epilogue& epilogue);

  HardGate gate_;  // in memory, since a constant would keep a register through the whole product
  Epilogue whole_;
  Epilogue rest_;
  Activation activation_ = Activation::None;
  float low_ = 0;
  float high_ = kInfinity;
};

}  // namespace npu::kernels
