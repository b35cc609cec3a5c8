#include "kernels/copy.h"

#include <cstring>
#include <utility>

#include "kernels/convert.h"
#include "kernels/move_bytes.h"
#include "kernels/parallel.h"

namespace npu::kernels {
namespace {

constexpr int64_t kCopyGrain = 2 * kGrainElements;
constexpr int64_t kTransposeBlock = 64;

// Alternates the lanes of the low (kHigh = 0) or high halves of two vectors.
template <int kHigh, class Row, size_t... kLane>
Row interleave(Row a, Row b, std::index_sequence<kLane...> /*lanes*/) {
  constexpr size_t kCount = sizeof...(kLane);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, ((kLane / 2) + (kHigh * kCount / 2) + (kLane % 2 * kCount))...);
#else
  return __builtin_shuffle(a, b, Row{((kLane / 2) + (kHigh * kCount / 2) + (kLane % 2 * kCount))...});
#endif
}

// A square of 16 bytes a side, by log2(side) perfect shuffles.
template <class T>
void transpose_square(T* target, int64_t target_stride, const T* source, int64_t source_stride) {
  typedef T Row __attribute__((vector_size(16)));  // NOLINT(modernize-use-using): GCC drops the attribute from an alias
  constexpr int kSide = 16 / sizeof(T);
  Row rows[kSide];
#pragma GCC unroll 8
  for (int row = 0; row < kSide; ++row) std::memcpy(&rows[row], source + (row * source_stride), sizeof(Row));
#pragma GCC unroll 3
  for (int round = 1; round < kSide; round *= 2) {
    Row mixed[kSide];
#pragma GCC unroll 4
    for (int64_t row = 0; row < kSide / 2; ++row) {
      mixed[2 * row] = interleave<0>(rows[row], rows[row + (kSide / 2)], std::make_index_sequence<kSide>());
      mixed[(2 * row) + 1] = interleave<1>(rows[row], rows[row + (kSide / 2)], std::make_index_sequence<kSide>());
    }
#pragma GCC unroll 8
    for (int row = 0; row < kSide; ++row) rows[row] = mixed[row];
  }
#pragma GCC unroll 8
  for (int row = 0; row < kSide; ++row) std::memcpy(target + (row * target_stride), &rows[row], sizeof(Row));
}

// target[row][column] = source[column][row]
template <class T>
void transpose_block(T* target, int64_t target_stride, const T* source, int64_t source_stride, int64_t rows,
                     int64_t columns) {
  constexpr int64_t kSide = 16 / sizeof(T);
  const int64_t whole_rows = rows / kSide * kSide;
  const int64_t whole_columns = columns / kSide * kSide;
  if (whole_columns == 0) {  // as in pixel_shuffle: the long loop goes inside
    for (int64_t column = 0; column < columns; ++column) {
#pragma GCC unroll 4
      for (int64_t row = 0; row < rows; ++row) {
        target[(row * target_stride) + column] = source[(column * source_stride) + row];
      }
    }
    return;
  }
  for (int64_t row = 0; row < whole_rows; row += kSide) {
    for (int64_t column = 0; column < whole_columns; column += kSide) {
      transpose_square(target + (row * target_stride) + column, target_stride, source + (column * source_stride) + row,
                       source_stride);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      target[(row * target_stride) + column] = source[(column * source_stride) + row];
    }
  }
}

// The source is contiguous along `across` and the target along dimension 0. Blocks keep both sides in cache.
template <class T>
void copy_transposed(const CopyParams& copy, int across) {
  LoopShape blocks = copy.shape;
  LoopStrides target_steps = copy.target_strides;
  LoopStrides source_steps = copy.source_strides;
  for (const int dim : {0, across}) {
    blocks.sizes[dim] = ceil_div(blocks.sizes[dim], kTransposeBlock);
    target_steps[dim] *= kTransposeBlock;
    source_steps[dim] *= kTransposeBlock;
  }
  const int64_t count = blocks.elements();
  parallel_for(count, grain_for(copy.shape.elements() / count), [&](int64_t begin, int64_t end) {
    LoopCursor block(blocks, begin);
    const auto extent = [&](int dim) {
      return std::min(kTransposeBlock, copy.shape.sizes[dim] - (block.index(dim) * kTransposeBlock));
    };
    for (; begin < end; ++begin, block.advance(1)) {
      transpose_block(static_cast<T*>(copy.target) + block.offset(target_steps), copy.target_strides[across],
                      static_cast<const T*>(copy.source) + block.offset(source_steps), copy.source_strides[0],
                      extent(across), extent(0));
    }
  });
}

void move_patch(char* target, PatchLayout to, const char* source, PatchLayout from, int64_t size, Patch patch) {
  for (int64_t row = 0; row < patch.rows; ++row, target += to.row_stride * size, source += from.row_stride * size) {
    if (to.stride == 1 && from.stride == 1) {
      move_bytes(target, source, patch.length * size);
    } else {
      move_elements(target, to.stride, source, from.stride, size, patch.length);
    }
  }
}

void copy_rows(const CopyParams& copy) {
  const bool converts = copy.target_type != copy.source_type;
  const int64_t target_size = converts ? size_of(copy.target_type) : copy.element_size;
  const int64_t source_size = converts ? size_of(copy.source_type) : copy.element_size;
  const PatchLayout to{copy.target_type, copy.target_strides[0], copy.target_strides[1]};
  const PatchLayout from{copy.source_type, copy.source_strides[0], copy.source_strides[1]};
  parallel_for(copy.shape.elements(), kCopyGrain, [&](int64_t begin, int64_t end) {
    for (LoopCursor cursor(copy.shape, begin); begin < end;) {
      char* target = static_cast<char*>(copy.target) + (cursor.offset(copy.target_strides) * target_size);
      const char* source = static_cast<const char*>(copy.source) + (cursor.offset(copy.source_strides) * source_size);
      const Patch patch = cursor.take_patch(end - begin);
      begin += patch.elements();
      if (converts) {
        convert_patch(target, to, source, from, patch);
      } else {
        move_patch(target, to, source, from, copy.element_size, patch);
      }
    }
  });
}

void copy_one(const CopyParams& copy) {
  if (copy.shape.elements() == 0) return;
  if (copy.target_type == copy.source_type && copy.target_strides[0] == 1 && copy.source_strides[0] > 1) {
    for (int dim = 1; dim < copy.shape.dims; ++dim) {
      if (copy.source_strides[dim] != 1) continue;
      if (copy.element_size == 2) return copy_transposed<uint16_t>(copy, dim);
      if (copy.element_size == 4) return copy_transposed<uint32_t>(copy, dim);
      if (copy.element_size == 8) return copy_transposed<uint64_t>(copy, dim);
    }
  }
  copy_rows(copy);
}

}  // namespace

void copy(std::span<const CopyParams> copies) {
  parallel_over_items(copies, [](const CopyParams& each) { return each.shape.elements(); }, copy_one);
}

void transpose_patch(void* target, const void* source, int64_t source_stride, DType dtype, Patch patch) {
  const auto transpose = [&]<class T>(T) {
    transpose_block(static_cast<T*>(target), patch.length, static_cast<const T*>(source), source_stride, patch.rows,
                    patch.length);
  };
  dtype == DType::Float32 ? transpose(uint32_t{}) : transpose(uint16_t{});
}

}  // namespace npu::kernels
