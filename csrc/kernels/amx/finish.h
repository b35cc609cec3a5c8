#pragma once

#include "kernels/amx/tiles.h"
#include "kernels/epilogue_stages.h"

namespace npu::kernels::amx {

// Turns squares of sums into their parts of the result, a few rows at a time between two products of tiles.
class Finisher {
 public:
  explicit Finisher(const GemmParams& params);

  // Where a square goes, once the last is finished. Rows are kSquareSide apart.
  float* sums() { return sums_; }
  void start(int64_t batch, int64_t row, int64_t column, int64_t rows, int64_t columns);

  static constexpr int64_t kMostParts = 4;
  bool is_done() const { return done_ == rows_; }
  void advance() { advance_(*this, kRowsPerPart); }
  void finish() {
    if (!is_done()) advance_(*this, kSquareSide);
  }

  bool are_all_finite() const { return finite_ == 0xffff; }

 private:
  static constexpr int64_t kRowsPerPart = kSquareSide / kMostParts;

  template <class Out>
  static void store_rows(Finisher& self, int64_t most);
  static void store_staged_rows(Finisher& self, int64_t most);
  static void store_any_rows(Finisher& self, int64_t most);
  void apply_epilogue() const;

  const GemmParams& params_;
  void (*advance_)(Finisher&, int64_t);
  std::optional<EpilogueStages> stages_;
  OutputMatrix out_;  // from the square's corner, as is the addend
  Matrix addend_;
  int64_t channel_ = 0, rows_ = 0, columns_ = 0, done_ = 0;
  uint16_t finite_ = 0xffff;
  Vec bias_[2]{};
  alignas(64) float row_bias_[kSquareSide]{};
  alignas(64) float sums_[kSquareFloats];
};

}  // namespace npu::kernels::amx
