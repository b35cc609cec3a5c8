#include "kernels/indexing.h"

#include "expect_close.h"

namespace npu::kernels::testing {
namespace {

constexpr int64_t kOuter = 3;
constexpr int64_t kCount = 401;

std::vector<int32_t> random_indices(int64_t count, int64_t bound, std::mt19937& engine) {
  std::vector<int32_t> indices(count);
  for (int32_t& index : indices) index = static_cast<int32_t>(engine() % bound);
  return indices;
}

// Pairs dense[o, i, w] with indexed[o, index[i], w].
IndexedLoop rows_loop(const std::vector<int32_t>& indices, int64_t bound, int64_t width) {
  IndexedLoop loop;
  loop.index_count = 1;
  loop.indices[0] = {indices.data(), DType::Int32, bound, 1, false};
  loop.index_steps[0] = width;
  loop.append({kOuter, std::ssize(indices) * width, bound * width, {}});
  loop.append({std::ssize(indices), width, 0, {1}});
  loop.append({width, 1, 1, {}});
  return loop;
}

int64_t indexed_offset(const std::vector<int32_t>& indices, int64_t bound, int64_t width, int64_t dense) {
  return (((dense / width / kCount * bound) + indices[dense / width % kCount]) * width) + (dense % width);
}

TEST(Indexing, GathersElementsOfAnySize) {
  std::mt19937 engine(8);
  const std::vector<int32_t> indices = random_indices(kCount, 11, engine);
  for (const int64_t size : {1, 2, 4, 8, 16}) {
    for (const int64_t width : {0, 1, 37}) {
      std::vector<uint8_t> source(kOuter * 11 * width * size);
      for (uint8_t& byte : source) byte = engine();
      std::vector<uint8_t> result(kOuter * kCount * width * size);
      gather_elements(rows_loop(indices, 11, width), size, source.data(), result.data());
      for (int64_t i = 0; i < kOuter * kCount * width; ++i) {
        ASSERT_EQ(std::memcmp(&result[i * size], &source[indexed_offset(indices, 11, width, i) * size], size), 0);
      }
    }
  }
}

TEST(Indexing, SumsRowsThatShareAnIndex) {
  std::mt19937 engine(9);
  for (const DType dtype : kComputeTypes) {
    for (const auto& [bound, width] : {std::pair<int64_t, int64_t>{11, 37}, {9000, 1}}) {
      const std::vector<int32_t> indices = random_indices(kCount, bound, engine);
      const Buffer source = Buffer::random(dtype, kOuter * kCount * width, engine);
      Buffer target = Buffer::random(dtype, kOuter * bound * width, engine);
      std::vector<double> expected = target.values();
      for (int64_t i = 0; i < source.size(); ++i) expected[indexed_offset(indices, bound, width, i)] += source[i];
      const IndexedLoop loop = rows_loop(indices, bound, width);
      Buffer scattered = target;  // NOLINT(performance-unnecessary-copy-initialization): written through data()
      reduce_into_elements(loop, {}, dtype, scattered.data(), scattered.size(), source.data());
      EXPECT_TRUE(is_close(scattered, expected));
      add_rows({dtype, target.data(), source.data(), loop.indices[0], kOuter, kCount, width});
      EXPECT_TRUE(is_close(target, expected));
    }
  }
}

TEST(Indexing, AnIndexOutOfRangeIsNamed) {
  std::vector<float> data(64);
  for (const int32_t index : {-1, 5}) {
    const std::vector<int32_t> indices{0, index};
    try {
      gather_elements(rows_loop(indices, 5, 2), 4, data.data(), &data[32]);
      ADD_FAILURE() << "accepted " << index;
    } catch (const std::out_of_range& error) {
      EXPECT_EQ(error.what(), "index " + std::to_string(index) + " is out of bounds for dimension 1 with size 5");
    }
    EXPECT_THROW(
        add_rows({DType::Float32, data.data(), &data[32], {indices.data(), DType::Int32, 5, 0, false}, 1, 2, 2}),
        std::out_of_range);
  }
}

}  // namespace
}  // namespace npu::kernels::testing
