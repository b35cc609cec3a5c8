// Products of sizes that go to AMX. On a CPU without it they would only repeat gemm_test.cpp, and are skipped.

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "gemm_case.h"
#include "kernels/amx/choice.h"
#include "kernels/epilogue.h"
#include "kernels/packed_weight.h"
#include "kernels/parallel.h"

namespace npu::kernels::testing::products {
namespace {

// Asked apart from is_used(), so that a fault in that skips nothing.
bool should_use_amx() {
  std::stringstream cpu;
  cpu << std::ifstream("/proc/cpuinfo").rdbuf();
  return std::string_view(instruction_set()) == "avx512" && std::getenv("NPU_WITHOUT_AMX") == nullptr &&
         cpu.str().find(" amx_bf16 ") != std::string::npos;
}

class Amx : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!should_use_amx()) GTEST_SKIP() << "needs a CPU with AMX, and the kernels for AVX-512";
  }
};

struct Size {
  int64_t m, n, k;
};

// Dense, and at the end of pages after which nothing may be touched.
class FencedMatrix {
 public:
  FencedMatrix(DType dtype, int64_t rows, int64_t columns, bool by_rows, const std::vector<double>& values)
      : bytes_(round_up(rows * columns * size_of(dtype), sysconf(_SC_PAGESIZE))),
        pages_(mmap(nullptr, 2 * bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    EXPECT_EQ(mprotect(pages_, bytes_, PROT_READ | PROT_WRITE), 0);
    void* data = advance(static_cast<char*>(pages_) + bytes_, dtype, -rows * columns);
    view_ = {data, dtype, by_rows ? columns : 1, by_rows ? 1 : rows};
    Buffer buffer(dtype, rows * columns);
    for (int64_t index = 0; index < rows * columns; ++index) {
      buffer.set((index / columns * view_.row_stride) + (index % columns * view_.column_stride), values[index]);
    }
    std::memcpy(data, buffer.data(), rows * columns * size_of(dtype));
  }
  ~FencedMatrix() { munmap(pages_, 2 * bytes_); }
  FencedMatrix(const FencedMatrix&) = delete;
  FencedMatrix& operator=(const FencedMatrix&) = delete;

  const Matrix& view() const { return view_; }

 private:
  int64_t bytes_;
  void* pages_;
  Matrix view_;
};

// Whole numbers below the limit in size.
std::vector<double> whole_numbers(int64_t count, int64_t limit, std::mt19937& engine) {
  std::vector<double> values(count);
  for (double& value : values) value = static_cast<double>(std::uniform_int_distribution(1 - limit, limit - 1)(engine));
  return values;
}

std::vector<float> exact_product(const std::vector<double>& a, const std::vector<double>& b, Size size) {
  std::vector<double> sums(size.m * size.n);
  for (int64_t index = 0; index < size.m * size.k; ++index) {
    double* row = &sums[index / size.k * size.n];
    const double* right = &b[index % size.k * size.n];
    for (int64_t column = 0; column < size.n; ++column) row[column] += a[index] * right[column];
  }
  return {sums.begin(), sums.end()};
}

std::vector<float> product_of(const Matrix& a, const Matrix& b, Size size, PackedWeight* packed = nullptr) {
  EXPECT_TRUE(amx::suits(size.m, size.n, size.k, a.dtype)) << size.m << "x" << size.n << "x" << size.k;
  std::vector<float> out(size.m * size.n, NAN);
  gemm({size.m, size.n, size.k, 1, a, b, OutputMatrix{out.data(), DType::Float32, size.n}}, packed);
  return out;
}

void expect_exact(DType dtype, const std::vector<double>& a, const std::vector<double>& b, Size size, int layouts = 0) {
  const FencedMatrix left(dtype, size.m, size.k, (layouts & 1) == 0, a);
  const FencedMatrix right(dtype, size.k, size.n, (layouts & 2) == 0, b);
  const std::vector<float> expected = exact_product(a, b, size);
  const auto same = [](float x, float y) { return x == y || (std::isnan(x) && std::isnan(y)); };
  PackedWeight packed;
  for (PackedWeight* copy : {static_cast<PackedWeight*>(nullptr), &packed, &packed}) {
    EXPECT_TRUE(std::ranges::equal(product_of(left.view(), right.view(), size, copy), expected, same))
        << size.m << "x" << size.n << "x" << size.k << ", dtype " << static_cast<int>(dtype) << ", layouts " << layouts;
  }
}

TEST_F(Amx, EveryOption) {
  std::mt19937 engine(1);
  for (int round = 0; round < 150 && !HasFailure(); ++round) {
    Case c = random_options(1, 1, 1, engine);
    const auto size = [&] { return 1 + static_cast<int64_t>(engine() % (c.input == DType::BFloat16 ? 80 : 150)); };
    while (!amx::suits(c.m, c.n, c.k, c.input)) std::tie(c.m, c.n, c.k) = std::tuple{size(), size(), size()};
    c.batch = 1 + static_cast<int64_t>(engine() % 6 / 5 * 2);
    check(c, engine);
  }
}

TEST_F(Amx, ShapesThatCrossBlocksAreExactAndStayInBounds) {
  std::mt19937 engine(2);
  for (const Size size :
       {Size{97, 209, 95}, Size{1100, 129, 127}, Size{127, 1090, 159}, Size{141, 150, 4131}, Size{290, 1000, 1001}}) {
    const std::vector<double> a = whole_numbers(size.m * size.k, 8, engine);
    const std::vector<double> b = whole_numbers(size.k * size.n, 8, engine);
    for (int variant = 0; variant < (size.m == 290 ? 3 : 12); ++variant) {
      expect_exact(kComputeTypes[variant % 3], a, b, size, variant % 4);
    }
  }
}

TEST_F(Amx, EveryBitOfAWideTypeCounts) {
  std::mt19937 engine(3);
  constexpr int64_t kSize = 128;
  const auto diagonal = [&](int64_t limit) {
    std::vector<double> values = whole_numbers(kSize * kSize, limit, engine);
    for (int64_t index = 0; index < kSize * kSize; ++index) values[index] *= index % (kSize + 1) == 0 ? 1 : 0;
    return values;
  };
  const auto dense = [&](int64_t limit) { return whole_numbers(kSize * kSize, limit, engine); };
  const Size size{kSize, kSize, kSize};
  expect_exact(DType::Float16, dense(1 << 11), diagonal(1 << 11), size);
  expect_exact(DType::Float32, dense(1 << 12), diagonal(1 << 11), size);
  expect_exact(DType::Float32, dense(1 << 24), diagonal(2), size);
  expect_exact(DType::Float32, diagonal(2), dense(1 << 24), size);
}

TEST_F(Amx, Float32IsAsAccurateAsOnVectors) {
  std::mt19937 engine(4);
  for (const Size size : {Size{200, 200, 64}, Size{150, 150, 1000}}) {
    const Buffer a = Buffer::random(DType::Float32, size.m * size.k, engine);
    const Buffer b = Buffer::random(DType::Float32, size.k * size.n, engine);
    const Matrix left{a.data(), DType::Float32, size.k}, right{b.data(), DType::Float32, size.n};
    const std::vector<float> exact = exact_product(a.values(), b.values(), size);
    const auto error_of = [&](const std::vector<float>& got) {
      double squares = 0;
      for (size_t index = 0; index < got.size(); ++index) squares += std::pow(got[index] - exact[index], 2);
      return std::sqrt(squares);
    };
    std::vector<float> on_vectors(exact.size());
    amx::allow(false);
    gemm({size.m, size.n, size.k, 1, left, right, OutputMatrix{on_vectors.data(), DType::Float32, size.n}});
    amx::allow(true);
    const std::vector<float> on_tiles = product_of(left, right, size);
    EXPECT_NE(on_tiles, on_vectors);
    EXPECT_LE(error_of(on_tiles), error_of(on_vectors)) << size.k;
  }
}

TEST_F(Amx, ValuesThatPiecesCannotHoldStillGiveTheRightResult) {
  std::mt19937 engine(5);
  const Size size{131, 150, 127};
  const std::vector<double> a = whole_numbers(size.m * size.k, 8, engine);
  const std::vector<double> b = whole_numbers(size.k * size.n, 8, engine);
  for (const DType dtype : kComputeTypes) {
    for (const double value : {HUGE_VAL, -HUGE_VAL, static_cast<double>(NAN)}) {
      std::vector<double> left = a, right = b;
      left[engine() % left.size()] = right.back() = value;
      expect_exact(dtype, left, b, size);
      expect_exact(dtype, a, right, size, 2);
    }
  }
  const auto scaled = [](std::vector<double> values, int64_t first, int exponent) {
    for (double& value : std::span(values).subspan(first)) value = std::ldexp(value, exponent);
    return values;
  };
  expect_exact(DType::Float32, std::vector(a.size(), 0x1p-149), scaled(b, 0, 30), size);
  const int64_t last_row = (size.m - 1) * size.k;
  expect_exact(DType::Float32, scaled(a, last_row, -149), scaled(b, 0, 30), size);
  expect_exact(DType::Float32, scaled(a, 0, 30), scaled(b, 0, -140), size, 3);
  expect_exact(DType::Float32, scaled(a, last_row, -70), scaled(b, 0, -70), size, 1);
  expect_exact(DType::Float16, scaled(a, 0, -24), scaled(b, 0, -24), size);
}

TEST_F(Amx, ResultsDoNotDependOnThreadsOrPacking) {
  std::mt19937 engine(6);
  const Size size{300, 410, 1651};
  for (const DType dtype : kComputeTypes) {
    const Operand a(dtype, 1, size.m, size.k, Layout::Rows, engine);
    const Operand b(dtype, 1, size.k, size.n, Layout::Columns, engine);
    set_thread_count(1);
    const std::vector<float> alone = product_of(a.view, b.view, size);
    set_thread_count(0);
    PackedWeight packed;
    EXPECT_EQ(product_of(a.view, b.view, size), alone);
    EXPECT_EQ(product_of(a.view, b.view, size, &packed), alone);
  }
}

TEST_F(Amx, TheEpilogueMeetsEachResultOnce) {
  std::mt19937 engine(7);
  const Size size{170, 390, 2100};
  const std::vector<double> a = whole_numbers(size.m * size.k, 8, engine);
  const std::vector<double> b = whole_numbers(size.k * size.n, 8, engine);
  const FencedMatrix left(DType::Float32, size.m, size.k, true, a), right(DType::Float32, size.k, size.n, false, b);
  std::vector<float> expected = exact_product(a, b, size);
  std::vector<float> residual(expected.size()), out(expected.size());
  for (size_t index = 0; index < expected.size(); ++index) expected[index] += residual[index] = index + 1;
  const Epilogue epilogue{
      .result = out.data(), .dtype = DType::Float32, .channels = size.n, .residual = residual.data()};
  GemmParams params{size.m, size.n, size.k, 1, left.view(), right.view(), {out.data(), DType::Float32, size.n}};
  params.epilogue = &epilogue;
  gemm(params);
  EXPECT_EQ(out, expected);
}

bool multiplies_ones() {
  constexpr int64_t kSize = 64;
  const Buffer ones(DType::BFloat16, kSize * kSize, 1);
  Buffer out(DType::BFloat16, kSize * kSize);
  const Matrix matrix{ones.data(), DType::BFloat16, kSize};
  gemm_serial({kSize, kSize, kSize, 1, matrix, matrix, OutputMatrix{out.data(), DType::BFloat16, kSize}});
  return out.values() == std::vector<double>(kSize * kSize, kSize);
}

TEST_F(Amx, AForkedChildKeepsIt) {
  ASSERT_TRUE(amx::is_used());
  GTEST_FLAG_SET(death_test_style, "fast");
  EXPECT_EXIT(_exit(multiplies_ones() ? 0 : 1), ::testing::ExitedWithCode(0), "");
}

// In a new process, since the first answer is kept.
TEST_F(Amx, VectorsServeBesideASmallSignalStack) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  for (const size_t bytes : {8192, 16384}) {
    const auto run = [bytes] {
      std::vector<char> memory(bytes);
      const stack_t stack{.ss_sp = memory.data(), .ss_flags = 0, .ss_size = bytes};
      _exit(sigaltstack(&stack, nullptr) == 0 && multiplies_ones() && amx::is_used() == (bytes > 8192) ? 0 : 1);
    };
    EXPECT_EXIT(run(), ::testing::ExitedWithCode(0), "") << bytes;
  }
}

TEST(AmxChoice, NeedsTheCpuAndEnoughWork) {
  EXPECT_EQ(amx::is_used(), should_use_amx());
  for (const DType dtype : kComputeTypes) {
    EXPECT_EQ(amx::suits(512, 512, 512, dtype), should_use_amx());
    EXPECT_FALSE(amx::suits(1, 512, 512, dtype) || amx::suits(512, 512, 0, dtype) || amx::suits(8, 8, 8, dtype));
  }
}

}  // namespace
}  // namespace npu::kernels::testing::products
