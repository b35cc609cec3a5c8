#pragma once

// Winograd's F(m, r), with m + r = 7: m outputs of an r-tap filter g over six inputs d are A'[(G g) * (B' d)], which
// takes six products in place of m r. Nested over two axes, F(4, 3) takes 36 products in place of 144.
//
// The matrices come from interpolation at 0, +-a, +-b and infinity. With P(x) = x (x^2 - a^2) (x^2 - b^2), point p has
// the coefficients of P(x) / (x - p) as its row of B', [1, p, p^2, ...] as its row of A, and the same over P'(p) as its
// row of G. Points near 1 in size and near each other's reciprocal lose far fewer bits than the textbook's 1 and 2.

#include <array>

#include "kernels/registers.h"

namespace npu::kernels::spatial::winograd {

constexpr float kA = 0.625F;
constexpr float kB = 1.5F;
constexpr float kA2 = kA * kA;
constexpr float kB2 = kB * kB;

template <size_t kSize>
using Line = std::array<Vec, kSize>;

// The rows of G, or of A, for the points 0, a and b.
template <int kLength, bool kFilter>
struct Powers {
  static constexpr std::array<float, kLength> of(float point, float derivative) {
    std::array<float, kLength> row{};
    double entry = kFilter ? 1.0 / derivative : 1.0;
    for (int power = 0; power < kLength; ++power, entry *= point) row[power] = static_cast<float>(entry);
    return row;
  }
  static constexpr float kZero = of(0, kA2* kB2)[0];
  static constexpr auto kOfA = of(kA, 2 * kA2 * (kA2 - kB2));
  static constexpr auto kOfB = of(kB, 2 * kB2 * (kB2 - kA2));
};

// B'
struct InputTransform {
  static constexpr int kIn = 6;
  static constexpr int kOut = 6;
  static NPU_INLINE Line<6> apply(const Line<6>& d) {
    const Vec even_a = d[4] - (kB2 * d[2]);
    const Vec odd_a = d[3] - (kB2 * d[1]);
    const Vec even_b = d[4] - (kA2 * d[2]);
    const Vec odd_b = d[3] - (kA2 * d[1]);
    return {d[4] - ((kA2 + kB2) * d[2]) + (kA2 * kB2 * d[0]),
            even_a + (kA * odd_a),
            even_a - (kA * odd_a),
            even_b + (kB * odd_b),
            even_b - (kB * odd_b),
            d[5] - ((kA2 + kB2) * d[3]) + (kA2 * kB2 * d[1])};
  }
};

// G or A
template <int kLength, bool kFilter>
struct ToPoints {
  static constexpr int kIn = kLength;
  static constexpr int kOut = 6;
  static NPU_INLINE Line<6> apply(const Line<kLength>& x) {
    using Rows = Powers<kLength, kFilter>;
    Vec a[2] = {Rows::kOfA[0] * x[0], Rows::kOfA[1] * x[1]};  // the even powers' terms, and the odd ones'
    Vec b[2] = {Rows::kOfB[0] * x[0], Rows::kOfB[1] * x[1]};
#pragma GCC unroll 3
    for (int power = 2; power < kLength; ++power) {
      a[power % 2] += Rows::kOfA[power] * x[power];
      b[power % 2] += Rows::kOfB[power] * x[power];
    }
    return {Rows::kZero * x[0], a[0] + a[1], a[0] - a[1], b[0] + b[1], b[0] - b[1], x.back()};
  }
};

// G' or A'
template <int kLength, bool kFilter>
struct FromPoints {
  static constexpr int kIn = 6;
  static constexpr int kOut = kLength;
  static NPU_INLINE Line<kLength> apply(const Line<6>& m) {
    using Rows = Powers<kLength, kFilter>;
    const Vec a[2] = {m[1] + m[2], m[1] - m[2]};
    const Vec b[2] = {m[3] + m[4], m[3] - m[4]};
    Line<kLength> x;
#pragma GCC unroll 5
    for (int power = 0; power < kLength; ++power) {
      x[power] = (Rows::kOfA[power] * a[power % 2]) + (Rows::kOfB[power] * b[power % 2]);
    }
    x.front() += Rows::kZero * m[0];
    x.back() += m[5];
    return x;
  }
};

// A square of vectors in memory.
struct Square {
  float* corner;
  int64_t row_step;
  int64_t column_step;

  Square moved(int64_t floats) const { return {corner + floats, row_step, column_step}; }
};

// Applies a transform along both axes. Returns the sum of the result's corners, which for FromPoints depends on every
// input.
template <class Transform>
Vec transform_square(const Square& from, const Square& to) {
  const Square source = from;
  const Square target = to;
  Line<Transform::kOut> rows[Transform::kIn];
  const float* row_start = source.corner;
#pragma GCC unroll 6
  for (int row = 0; row < Transform::kIn; ++row, row_start = opaque(row_start + source.row_step)) {
    Line<Transform::kIn> line;
#pragma GCC unroll 6
    for (int column = 0; column < Transform::kIn; ++column) {
      line[column] = opaque(load(row_start + (column * source.column_step)));
    }
    rows[row] = Transform::apply(line);
  }
  Vec corners{};
  float* column_start = target.corner;
#pragma GCC unroll 6
  for (int column = 0; column < Transform::kOut; ++column, column_start = opaque(column_start + target.column_step)) {
    Line<Transform::kIn> line;
#pragma GCC unroll 6
    for (int row = 0; row < Transform::kIn; ++row) line[row] = rows[row][column];
    const Line<Transform::kOut> result = Transform::apply(line);
#pragma GCC unroll 6
    for (int row = 0; row < Transform::kOut; ++row) store(column_start + (row * target.row_step), result[row]);
    if (Transform::kOut < 6 && (column == 0 || column == Transform::kOut - 1))
      corners += result.front() + result.back();
  }
  return corners;
}

}  // namespace npu::kernels::spatial::winograd
