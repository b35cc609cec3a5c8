#pragma once

// AMX's eight tile registers, each of 16 rows of 16 words, and the inner loop of a product on them.
// The instructions are assembly, since GCC's intrinsics do not tell it which memory they read.

#include "kernels/amx/amx.h"

namespace npu::kernels::amx {

constexpr int64_t kSide = 16;
constexpr int64_t kTileWords = kSide * kSide;
constexpr int64_t kStepDepth = 2 * kSide;   // a word is two values
constexpr int64_t kSquareSide = 2 * kSide;  // two by two tiles of sums are computed at a time
constexpr int64_t kSquareFloats = kSquareSide * kSquareSide;

constexpr int pieces_of(DType dtype) { return dtype == DType::BFloat16 ? 1 : dtype == DType::Float16 ? 2 : 3; }

// Tiles exist on this thread while this does. Released, they cost a switch of threads nothing and let the core sleep.
class Tiles {
 public:
  Tiles() { asm volatile("ldtilecfg %0" : : "m"(kShapes)); }
  ~Tiles() { asm volatile("tilerelease"); }
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;

 private:
  struct alignas(64) Shapes {
    uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kShapes{1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

template <int kTile>
NPU_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

// With the hint that it is not needed again soon, which is 10% faster from the L2 cache.
template <int kTile>
NPU_INLINE void load_tile(const float* source, int64_t stride = kSide) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(source), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
NPU_INLINE void store_tile(float* target, int64_t stride) {  // NOLINT(readability-non-const-parameter)
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(target), "r"(stride), "i"(kTile) : "memory");
}

template <int kSums, int kLeft, int kRight>
NPU_INLINE void add_tile_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

// Packed lines, from one of them and a step of depth on: [16 lines][step][piece][tile].
struct TiledLines {
  const float* words;
  int64_t stride;  // from 16 lines to the next

  TiledLines from(int64_t line) const { return {words + (line / kSide * stride), stride}; }
};

// Sums of up to 32 rows and columns, in tiles 0 to 3. Tiles 4 and 5 hold a piece of a, and 6 and 7 one of b.
template <bool kTall, bool kWide>
struct Square {
  NPU_INLINE static void for_each_sum(int64_t stride, const auto& body) {
    body.template operator()<0>(0);
    if constexpr (kWide) body.template operator()<1>(kSide);
    if constexpr (kTall) body.template operator()<2>(kSide * stride);
    if constexpr (kTall && kWide) body.template operator()<3>((kSide * stride) + kSide);
  }

  NPU_INLINE static void clear() {
    for_each_sum(0, []<int kTile>(int64_t) { zero_tile<kTile>(); });
  }
  NPU_INLINE static void read(const float* sums, int64_t stride) {
    for_each_sum(stride, [=]<int kTile>(int64_t offset) { load_tile<kTile>(sums + offset, stride); });
  }
  NPU_INLINE static void write(float* sums, int64_t stride) {
    for_each_sum(stride, [=]<int kTile>(int64_t offset) { store_tile<kTile>(sums + offset, stride); });
  }

  // One step of depth. Small products come first, and each but the first keeps one operand of the last.
  // `meanwhile` is called after each, which keeps the tiles busy for 64 cycles.
  template <int kPieces>
  NPU_INLINE static void add_step(TiledLines a, TiledLines b, const auto& meanwhile) {
    const auto piece = [](TiledLines lines, int index) {
      return TiledLines{lines.words + (index * kTileWords), lines.stride};
    };
    add_both(a, piece(b, kPieces - 1));
    meanwhile();
    if constexpr (kPieces == 3) {
      add_right(piece(b, 1));
      meanwhile();
    }
    if constexpr (kPieces > 1) {
      add_left(piece(a, 1));
      meanwhile();
      add_right(b);
      meanwhile();
      if constexpr (kPieces == 3) {
        add_left(piece(a, 2));
        meanwhile();
      }
      add_left(a);
      meanwhile();
    }
  }

 private:
  // Tile registers are not renamed, so each load stands as late as it can.
  NPU_INLINE static void add_both(TiledLines a, TiledLines b) {
    load_tile<4>(a.words);
    load_tile<6>(b.words);
    add_tile_product<0, 4, 6>();
    if constexpr (kWide) {
      load_tile<7>(b.words + b.stride);
      add_tile_product<1, 4, 7>();
    }
    add_lower_left(a);
  }

  NPU_INLINE static void add_left(TiledLines a) {
    load_tile<4>(a.words);
    add_tile_product<0, 4, 6>();
    if constexpr (kWide) add_tile_product<1, 4, 7>();
    add_lower_left(a);
  }

  NPU_INLINE static void add_lower_left(TiledLines a) {
    if constexpr (kTall) {
      load_tile<5>(a.words + a.stride);
      add_tile_product<2, 5, 6>();
      if constexpr (kWide) add_tile_product<3, 5, 7>();
    }
  }

  NPU_INLINE static void add_right(TiledLines b) {
    load_tile<6>(b.words);
    add_tile_product<0, 4, 6>();
    if constexpr (kTall) add_tile_product<2, 5, 6>();
    if constexpr (kWide) {
      load_tile<7>(b.words + b.stride);
      add_tile_product<1, 4, 7>();
      if constexpr (kTall) add_tile_product<3, 5, 7>();
    }
  }
};

constexpr int64_t products_of(int pieces) { return pieces == 1 ? 1 : 2 * pieces; }

// Calls `body(Square<...>{})` with the smallest that covers so many rows and columns.
NPU_INLINE void dispatch_square(int64_t rows, int64_t columns, const auto& body) {
  if (rows > kSide) return columns > kSide ? body(Square<true, true>{}) : body(Square<true, false>{});
  return columns > kSide ? body(Square<false, true>{}) : body(Square<false, false>{});
}

}  // namespace npu::kernels::amx
