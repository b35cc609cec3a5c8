#include "kernels/gemm.h"

#include <gtest/gtest.h>

#include "buffer.h"
#include "gemm_case.h"
#include "kernels/packed_weight.h"
#include "kernels/parallel.h"

namespace npu::kernels::testing::products {
namespace {

TEST(Gemm, SmallShapesWithEveryOption) {
  std::mt19937 engine(1);
  const int64_t sizes[] = {0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 13, 16, 17, 32, 33, 50, 70};
  const auto size = [&] { return sizes[engine() % std::size(sizes)]; };
  for (int round = 0; round < 800 && !HasFailure(); ++round) {
    Case c = random_options(size(), size(), size(), engine);
    c.batch = 1 + static_cast<int64_t>(engine() % 4 / 3 * 2);
    check(c, engine);
  }
}

TEST(Gemm, ShapesThatCrossBlocksInEveryTransposition) {
  std::mt19937 engine(2);
  const int64_t shapes[][3] = {{1, 301, 131},  {3, 70, 515},   {14, 130, 257}, {32, 150, 140}, {150, 1, 200},
                               {200, 9, 70},   {70, 270, 37},  {53, 18, 1101}, {2, 3, 9001},   {20, 30, 2101},
                               {2, 200, 1601}, {110, 20, 530}, {300, 3, 3}};
  for (const auto& [m, n, k] : shapes) {
    for (int variant = 0; variant < 12 && !HasFailure(); ++variant) {
      Case c = random_options(m, n, k, engine);
      c.input = c.output = kComputeTypes[variant / 4];
      c.a = static_cast<Layout>(variant % 2);
      c.b = static_cast<Layout>(variant / 2 % 2);
      check(c, engine);
    }
  }
}

TEST(Gemm, ManyTinyProducts) {
  std::mt19937 engine(4);
  for (int round = 0; round < 60 && !HasFailure(); ++round) {
    Case c = random_options(1 + (round % 5), 1 + (round % 4), 1 + (round % 9), engine);
    c.batch = 70;
    check(c, engine);
  }
}

TEST(Gemm, BatchesOfDenseMatricesAreFinishedTogether) {
  std::mt19937 engine(5);
  constexpr int64_t kBatch = 100;
  const Buffer a = Buffer::random(DType::Float32, kBatch * 9, engine);
  const float identity[] = {1, 0, 0, 0, 1, 0, 0, 0, 1};
  std::vector<float> identities;
  // NOLINTNEXTLINE(performance-inefficient-vector-operation): a handful of cases
  for (int64_t index = 0; index < kBatch * 9; ++index) identities.push_back(identity[index % 9]);
  for (const int64_t batch_stride : {0, 9}) {
    Buffer out(DType::Float32, kBatch * 9);
    gemm({3, 3, 3, kBatch, Matrix{a.data(), DType::Float32, 3, 1, 9},
          Matrix{identities.data(), DType::Float32, 3, 1, batch_stride},
          OutputMatrix{out.data(), DType::Float32, 3, 1, 9}});
    EXPECT_EQ(out.values(), a.values());
  }
}

TEST(Gemm, ManyRowsWithSumsKeptBetweenBlocks) {
  std::mt19937 engine(3);
  Case c{1100, 16, 780};
  c.beta = 0;
  check(c, engine);
  c.input = c.output = DType::Float16;
  check(c, engine);
}

TEST(Gemm, WideProductsThatArrangeTheLeftOperandOnce) {
  std::mt19937 engine(6);
  for (int variant = 0; variant < 6 && !HasFailure(); ++variant) {
    Case c = random_options(49 + (variant * 7), 259, 130 + (variant % 3), engine);
    c.input = c.output = kComputeTypes[variant / 2];
    c.a = static_cast<Layout>(variant % 2);
    c.b = Layout::Rows;
    check(c, engine);
  }
}

TEST(Gemm, APackedOperandChangesNoSum) {
  std::mt19937 engine(7);
  const int64_t shapes[][3] = {{1, 40, 70}, {30, 301, 131}, {49, 130, 800}, {200, 75, 1601}, {300, 9, 20}};
  for (const auto& [m, n, k] : shapes) {
    for (const DType dtype : kComputeTypes) {
      const Operand a(dtype, 1, m, k, Layout::Rows, engine);
      const Operand b(dtype, 1, k, n, Layout::Columns, engine);
      PackedWeight packed;
      const auto product = [&](PackedWeight* copy) {
        Buffer out(dtype, m * n);
        gemm({m, n, k, 1, a.view, b.view, OutputMatrix{out.data(), dtype, n}}, copy);
        return out.values();
      };
      const std::vector<double> expected = product(nullptr);
      EXPECT_EQ(product(&packed), expected) << m;
      EXPECT_EQ(product(&packed), expected) << m;
    }
  }
}

TEST(Gemm, FewRowsDoNotDependOnTheThreadCount) {
  std::mt19937 engine(8);
  for (const auto& [m, n] : {std::pair<int64_t, int64_t>{2, 256}, {1, 130}, {6, 200}, {20, 144}}) {
    const Operand a(DType::Float32, 1, m, 1000, Layout::Rows, engine);
    const Operand b(DType::Float32, 1, 1000, n, Layout::Rows, engine);
    const auto product = [&](int threads) {
      set_thread_count(threads);
      std::vector<float> out(m * n);
      gemm({m, n, 1000, 1, a.view, b.view, OutputMatrix{out.data(), DType::Float32, n}});
      return out;
    };
    const std::vector<float> alone = product(1);
    EXPECT_EQ(product(0), alone) << m;
  }
}

TEST(Gemm, ZeroFactorsHideNaN) {
  const Buffer nans(DType::Float32, 4);
  const Buffer twos(DType::Float32, 4, 2);
  Buffer out(DType::Float32, 4);
  const Matrix nan{nans.data(), DType::Float32, 2};
  const Matrix two{twos.data(), DType::Float32, 2};
  gemm({2, 2, 2, 1, two, two, {out.data(), DType::Float32, 2}, nan, 1, 0});
  EXPECT_EQ(out.values(), std::vector<double>(4, 8));
  gemm({2, 2, 2, 1, nan, nan, {out.data(), DType::Float32, 2}, two, 0, 3});
  EXPECT_EQ(out.values(), std::vector<double>(4, 6));
}

}  // namespace
}  // namespace npu::kernels::testing::products
