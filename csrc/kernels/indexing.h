#pragma once

#include "kernels/types.h"

namespace npu::kernels {

// Int64 or Int32 positions in a dimension of `bound` elements. One out of range throws std::out_of_range.
struct IndexArray {
  const void* data;
  DType dtype;
  int64_t bound;
  int64_t dim;  // for the message
  bool wraps;   // whether negative ones count from the end
};

// Pairs each element of a dense operand with an element of an indexed one, whose offset is the sum of a strided part
// and of each index times its `index_step`. Strides count elements.
struct IndexedLoop {
  static constexpr int kMaxRank = 6;
  static constexpr int kMaxIndices = 4;

  struct Dim {
    int64_t size = 1;
    int64_t dense = 0;
    int64_t indexed = 0;
    int64_t index[kMaxIndices] = {};
  };

  int rank = 0;
  int index_count = 0;
  Dim dims[kMaxRank];  // outermost first
  IndexArray indices[kMaxIndices] = {};
  int64_t index_steps[kMaxIndices] = {};

  // Merges it into the last one if it can. Returns false if there is no room.
  bool append(const Dim& dim) {
    if (dim.size == 1) return true;
    if (rank > 0) {
      Dim& last = dims[rank - 1];
      bool merges = last.dense == dim.size * dim.dense && last.indexed == dim.size * dim.indexed;
      for (int which = 0; which < kMaxIndices; ++which) {
        merges = merges && last.index[which] == dim.size * dim.index[which];
      }
      if (merges) {
        const int64_t size = last.size * dim.size;
        last = dim;
        last.size = size;
        return true;
      }
    }
    if (rank == kMaxRank) return false;
    dims[rank++] = dim;
    return true;
  }
};

// dense = indexed, for elements of 1, 2, 4, 8 or 16 bytes.
NPU_KERNEL_API void gather_elements(const IndexedLoop& loop, int64_t element_size, const void* indexed, void* dense);
// indexed = dense, where the last of several writes to an element stays. `indexed` has `size` elements, with no gap or
// overlap.
NPU_KERNEL_API void scatter_elements(const IndexedLoop& loop, int64_t element_size, void* indexed, int64_t size,
                                     const void* dense);

struct ScatterReduction {
  enum class Kind : uint8_t { Sum, Mean, Product, Maximum, Minimum };

  Kind kind = Kind::Sum;
  bool includes_target = true;  // an element that nothing reaches keeps its value either way
};

// Reduces dense into indexed, in float32 and in the loop's order, on such an operand.
NPU_KERNEL_API void reduce_into_elements(const IndexedLoop& loop, ScatterReduction reduction, DType dtype,
                                         void* indexed, int64_t size, const void* dense);

// target[o, index[i], :] += scale * source[o, i, :] on contiguous operands. Each row is summed in float32, in order.
struct AddRowsParams {
  DType dtype;
  void* target;        // [outer, index.bound, width]
  const void* source;  // [outer, count, width]
  IndexArray index;
  int64_t outer;
  int64_t count;
  int64_t width;
  float scale = 1;
  bool from_zero = false;  // overwrites the whole target
  bool averages = false;   // divides by how often the index occurs
  int64_t skipped = -1;    // a row that takes nothing
};

NPU_KERNEL_API void add_rows(const AddRowsParams& params);

}  // namespace npu::kernels
