#pragma once

// Splits operands into bfloat16 pieces, in tiles. See Note [Products on AMX].

#include "kernels/amx/tiles.h"

namespace npu::kernels::amx {

// The floats that 16 lines take.
constexpr int64_t tiled_stride(int64_t depth, DType dtype) {
  return ceil_div(depth, kStepDepth) * pieces_of(dtype) * kTileWords;
}

// Packs source[lines, depth] as TiledLines, with zeros to fill the tiles. It works in parts of about 100 instructions,
// which is what a core can do for free between two products of tiles.
class Packer {
 public:
  void start(const Matrix& source, int64_t lines, int64_t depth, Side side, float* target, int64_t stride);

  int64_t parts_left() const { return parts_left_; }
  // At most as many as are left.
  void advance(int64_t parts) { advance_(*this, parts); }

  // Packs what is left. For float32, returns about the least magnitude in the source other than zero.
  float finish();

 private:
  template <class T, bool kAlongDepth, bool kTurns>
  static void advance_as(Packer& self, int64_t parts);

  void (*advance_)(Packer&, int64_t) = nullptr;
  int64_t parts_left_ = 0;
  Matrix runs_;  // the source or its transpose, whichever has contiguous rows
  int64_t count_ = 0, length_ = 0;
  float* target_ = nullptr;
  int64_t stride_ = 0;
  // Of the next 16 lines by 32 of depth.
  int64_t run_ = 0, index_ = 0, part_ = 0;
  const void* from_ = nullptr;
  int64_t from_stride_ = 0;
  float* to_ = nullptr;
  Vec least_{};
  alignas(64) float edge_[2 * kTileWords];
  alignas(64) float turned_[2 * kTileWords];
};

// pack_operand leaves that magnitude first, and the lines after so many floats.
constexpr int64_t kPackedHeader = 16;

}  // namespace npu::kernels::amx
