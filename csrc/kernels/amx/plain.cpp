// Products of small blocks of bfloat16 pairs, which tiles read where they lie.

#if defined(__AVX512F__)

#include "kernels/amx/tiles.h"

namespace npu::kernels::amx {
namespace {

// Of a block that may end within the tile.
template <int kTile>
NPU_INLINE void load_part(const float* corner, int64_t stride, int64_t rows, int64_t words, float* room) {
  if (rows >= kSide && words >= kSide) return load_tile<kTile>(corner, stride);
  for (int64_t row = 0; row < kSide; ++row) {
    store(room + (row * kSide), row < rows ? load(corner + (row * stride), std::min(words, kSide)) : Vec{});
  }
  load_tile<kTile>(room);
}

template <int kTile>
NPU_INLINE void store_part(float* corner, int64_t stride, int64_t rows, float* room) {
  if (rows >= kSide) return store_tile<kTile>(corner, stride);
  store_tile<kTile>(room, kSide);
  for (int64_t row = 0; row < rows; ++row) store(corner + (row * stride), load(room + (row * kSide)));
}

template <bool kTall, bool kWide>
void multiply_plain_square(Square<kTall, kWide> square, ProductSize size, PlainRows<const float> a,
                           PlainRows<const float> b, PlainRows<float> c, bool accumulate) {
  alignas(64) float room[kTileWords];
  const auto for_each_sum = [&](const auto& body) {
    square.for_each_sum(c.stride, [&]<int kTile>(int64_t offset) {
      body.template operator()<kTile>(c.data + offset, size.rows - (kTile / 2 * kSide));
    });
  };
  for_each_sum([&]<int kTile>(float* corner, int64_t rows) {
    accumulate ? load_part<kTile>(corner, c.stride, rows, kSide, room) : zero_tile<kTile>();
  });
  for (int64_t words = size.depth; words > 0; words -= kSide, a.data += kSide, b.data += kSide * b.stride) {
    load_part<4>(a.data, a.stride, size.rows, words, room);
    load_part<6>(b.data, b.stride, words, kSide, room);
    add_tile_product<0, 4, 6>();
    if constexpr (kWide) {
      load_part<7>(b.data + kSide, b.stride, words, kSide, room);
      add_tile_product<1, 4, 7>();
    }
    if constexpr (kTall) {
      load_part<5>(a.data + (kSide * a.stride), a.stride, size.rows - kSide, words, room);
      add_tile_product<2, 5, 6>();
      if constexpr (kWide) add_tile_product<3, 5, 7>();
    }
  }
  for_each_sum([&]<int kTile>(float* corner, int64_t rows) { store_part<kTile>(corner, c.stride, rows, room); });
}

}  // namespace

void multiply_plain(ProductSize size, PlainRows<const float> a, PlainRows<const float> b, PlainRows<float> c,
                    bool accumulate) {
  const Tiles tiles;
  for (int64_t row = 0; row < size.rows; row += kSquareSide) {
    for (int64_t column = 0; column < size.columns; column += kSquareSide) {
      const ProductSize rest{size.rows - row, size.columns - column, size.depth};
      dispatch_square(rest.rows, rest.columns, [&](auto square) {
        multiply_plain_square(square, rest, {a.data + (row * a.stride), a.stride}, {b.data + column, b.stride},
                              {c.data + (row * c.stride) + column, c.stride}, accumulate);
      });
    }
  }
}

}  // namespace npu::kernels::amx

#endif
