#include "kernels/indexing.h"

#include <numeric>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "kernels/convert.h"
#include "kernels/move_bytes.h"
#include "kernels/parallel.h"
#include "kernels/simd.h"
#include "kernels/staging.h"

namespace npu::kernels {
namespace {

using Dim = IndexedLoop::Dim;

[[noreturn, gnu::noinline]] void reject(int64_t dim, int64_t bound, int64_t index) {
  throw std::out_of_range("index " + std::to_string(index) + " is out of bounds for dimension " + std::to_string(dim) +
                          " with size " + std::to_string(bound));
}

NPU_INLINE int64_t checked(const IndexArray& array, int64_t given) {
  if (static_cast<uint64_t>(given) < static_cast<uint64_t>(array.bound)) [[likely]] {
    return given;
  }
  if (!array.wraps || given >= 0 || given < -array.bound) reject(array.dim, array.bound, given);
  return given + array.bound;
}

NPU_INLINE int64_t read_index(const IndexArray& array, int64_t offset) {
  return checked(array, array.dtype == DType::Int64 ? static_cast<const int64_t*>(array.data)[offset]
                                                    : static_cast<const int32_t*>(array.data)[offset]);
}

NPU_INLINE void move_by(Dim& position, const Dim& dim, int64_t steps) {
  position.dense += steps * dim.dense;
  position.indexed += steps * dim.indexed;
#pragma GCC unroll 4
  for (int which = 0; which < IndexedLoop::kMaxIndices; ++which) position.index[which] += steps * dim.index[which];
}

int64_t element_count(const IndexedLoop& loop) {
  int64_t count = 1;
  for (int dim = 0; dim < loop.rank; ++dim) count *= loop.dims[dim].size;
  return count;
}

// A loop over stretches of elements, along which the indices stand still and both sides are contiguous.
struct Stretches {
  IndexedLoop loop;
  int64_t length = 1;

  explicit Stretches(const IndexedLoop& elements) : loop(elements) {
    Dim& inner = loop.dims[std::max(loop.rank - 1, 0)];
    if (inner.dense != 1 || inner.indexed != 1 || std::ranges::any_of(inner.index, std::identity())) return;
    length = std::exchange(inner, {}).size;
    --loop.rank;
  }

  int64_t count() const { return length == 0 ? 0 : element_count(loop); }
};

// The usual innermost loop, with one Int64 index. On its own, its state fits in registers.
[[gnu::noinline, gnu::flatten]] void walk_line(const IndexedLoop& loop, const Dim& inner, const Dim& start,
                                               int64_t count, auto visit) {
  const IndexArray array = loop.indices[0];
  const int64_t index_step = loop.index_steps[0];
  const Dim line = inner;
  Dim at = start;
  const int64_t* index = static_cast<const int64_t*>(array.data) + at.index[0];
  for (; count > 0; --count, index += line.index[0], at.indexed += line.indexed, at.dense += line.dense) {
    visit(at.indexed + (checked(array, *index) * index_step), at.dense);
  }
}

// Calls `visit(indexed offset, dense offset)` for positions [begin, end) of the loop.
void walk(const IndexedLoop& loop, int64_t begin, int64_t end, auto visit) {
  const int last = std::max(loop.rank - 1, 0);
  const Dim inner = loop.dims[last];
  int64_t coordinates[IndexedLoop::kMaxRank] = {};
  Dim position;
  for (int64_t dim = last, rest = begin; rest > 0; rest /= loop.dims[dim--].size) {
    coordinates[dim] = rest % loop.dims[dim].size;
    move_by(position, loop.dims[dim], coordinates[dim]);
  }
  const auto indexed_offset = [&](int64_t step) {
    int64_t offset = position.indexed + (step * inner.indexed);
    for (int which = 0; which < loop.index_count; ++which) {
      offset += read_index(loop.indices[which], position.index[which] + (step * inner.index[which])) *
                loop.index_steps[which];
    }
    return offset;
  };
  while (begin < end) {
    const int64_t count = std::min(inner.size - coordinates[last], end - begin);
    if (loop.index_count == 1 && loop.indices[0].dtype == DType::Int64) {
      walk_line(loop, inner, position, count, visit);
    } else {
      for (int64_t step = 0; step < count; ++step) visit(indexed_offset(step), position.dense + (step * inner.dense));
    }
    begin += count;
    move_by(position, inner, -coordinates[last]);
    coordinates[last] = 0;
    for (int dim = last - 1; dim >= 0; --dim) {
      const int64_t steps = coordinates[dim] + 1 < loop.dims[dim].size ? 1 : -coordinates[dim];
      move_by(position, loop.dims[dim], steps);
      coordinates[dim] += steps;
      if (steps == 1) break;
    }
  }
}

// All the stretches, where each of the `size` indexed elements is visited by one thread, in the loop's order.
void walk_to_write(const Stretches& stretches, int64_t size, auto visit) {
  constexpr int64_t kShortestSharedStretch = 16;
  const IndexedLoop& loop = stretches.loop;
  const int64_t count = stretches.count();
  if (count == 0) return;
  const auto walk_part = [&](int64_t begin, int64_t end, std::pair<int64_t, int64_t> own) {
    walk(loop, begin, end, [=](int64_t to, int64_t from) {
      if (to >= own.first && to < own.second) visit(to, from);
    });
  };
  // Slices of the outermost dimension are independent if it is not the indexed one.
  if (const int64_t slices = loop.dims[0].size; loop.dims[0].indexed != 0) {
    const int64_t slice = count / slices;
    return parallel_for(slices, grain_for(slice * stretches.length),
                        [&](int64_t begin, int64_t end) { walk_part(begin * slice, end * slice, {0, size}); });
  }
  // Two stretches are the same or apart, so each thread can take those that start in its part.
  const int64_t most = stretches.length >= kShortestSharedStretch ? std::min(thread_count(), 8) : 1;
  const int64_t parts = std::clamp<int64_t>(count * stretches.length / kGrainElements, 1, most);
  parallel_tasks(parts, [&](int64_t part) { walk_part(0, count, Share{part, parts}.of(0, size)); });
}

// Calls `body(move)`, where `move(target, to, source, from)` copies a stretch of elements of that size.
void dispatch_move(int64_t element_size, int64_t length, const auto& body) {
  const auto move_single = [&]<int64_t kSize>(std::integral_constant<int64_t, kSize>) {
    body([](char* target, int64_t to, const char* source, int64_t from) {
      std::memcpy(target + (to * kSize), source + (from * kSize), kSize);
    });
  };
  if (length == 1 && element_size == 1) return move_single(std::integral_constant<int64_t, 1>{});
  if (length == 1 && element_size == 2) return move_single(std::integral_constant<int64_t, 2>{});
  if (length == 1 && element_size == 4) return move_single(std::integral_constant<int64_t, 4>{});
  if (length == 1 && element_size == 8) return move_single(std::integral_constant<int64_t, 8>{});
  body([=](char* target, int64_t to, const char* source, int64_t from) {
    move_bytes(target + (to * element_size), source + (from * element_size), length * element_size);
  });
}

template <class T>
void combine_into(const Stretches& stretches, float* indexed, int64_t size, const T* dense, auto combine) {
  const int64_t length = stretches.length;
  if (length < kLanes) {  // since a partial vector is slow to store and load again
    return walk_to_write(stretches, size, [=](int64_t to, int64_t from) {
      for (int64_t step = 0; step < length; ++step) {
        indexed[to + step] = combine(splat(indexed[to + step]), splat(to_float(dense[from + step])))[0];
      }
    });
  }
  walk_to_write(stretches, size, [=](int64_t to, int64_t from) {
    for_each_vector(length, [=](int64_t at, auto lanes) {
      store(indexed + to + at, combine(load(indexed + to + at, lanes), load(dense + from + at, lanes)), lanes);
    });
  });
}

// Replaces each element that the loop reaches by `change(element)`, as often as it is reached.
void change_reached(const Stretches& stretches, float* indexed, int64_t size, auto change) {
  walk_to_write(stretches, size, [=, length = stretches.length](int64_t to, int64_t /*from*/) {
#pragma omp simd
    for (int64_t step = 0; step < length; ++step) indexed[to + step] = change(indexed[to + step]);
  });
}

void reset_reached(const Stretches& stretches, float* indexed, int64_t size, float value) {
  change_reached(stretches, indexed, size, [=](float) { return value; });
}

void divide_by_counts(const Stretches& stretches, float* sums, int64_t size, bool includes_target) {
  const LocalScratch<float> counts(size);
  std::fill_n(counts.data(), size, includes_target ? 1.0F : 0.0F);
  change_reached(stretches, counts.data(), size, [](float count) { return count + 1; });
  for_each_vector(size, [&](int64_t at, auto lanes) {
    store(sums + at, load(sums + at, lanes) / max(load(&counts[at], lanes), splat(1)), lanes);
  });
}

template <class T>
void reduce_into_floats(const IndexedLoop& loop, ScatterReduction reduction, float* indexed, int64_t size,
                        const T* dense) {
  using enum ScatterReduction::Kind;
  const Stretches stretches(loop);
  const auto reduce = [&](float identity, auto combine) {
    if (!reduction.includes_target) reset_reached(stretches, indexed, size, identity);
    combine_into(stretches, indexed, size, dense, combine);
  };
  if (reduction.kind == Product) return reduce(1, [](Vec a, Vec b) { return a * b; });
  if (reduction.kind == Maximum) return reduce(-kInfinity, [](Vec a, Vec b) { return maximum(a, b); });
  if (reduction.kind == Minimum) return reduce(kInfinity, [](Vec a, Vec b) { return minimum(a, b); });
  reduce(0, [](Vec a, Vec b) { return a + b; });
  if (reduction.kind == Mean) divide_by_counts(stretches, indexed, size, reduction.includes_target);
}

// Rounds each sum once, in time that does not depend on the target's size.
template <class T>
void add_to_few_halves(const IndexedLoop& loop, T* indexed, const T* dense) {
  std::unordered_map<int64_t, float> sums;
  walk(loop, 0, element_count(loop), [&](int64_t to, int64_t from) {
    sums.try_emplace(to, to_float(indexed[to])).first->second += to_float(dense[from]);
  });
  for (const auto& [offset, sum] : sums) indexed[offset] = from_float<T>(sum);
}

// The source rows grouped by their target row, each group in its original order.
class RowGroups {
 public:
  explicit RowGroups(const AddRowsParams& params) : entries_(params.count) {
    for (int64_t row = 0; row < params.count; ++row) {
      const int64_t target = read_index(params.index, row);
      if (target != params.skipped) entries_[size_++] = {target, row};
    }
    if (params.index.bound > 16 * size_) {
      std::sort(entries_.data(), entries_.data() + size_, [](const Entry& a, const Entry& b) {
        return a.target != b.target ? a.target < b.target : a.source < b.source;
      });
    } else {
      sort_by_counting(params.index.bound);
    }
  }

  struct Entry {
    int64_t target;
    int64_t source;
  };

  // The first entry whose target is not before `target`.
  const Entry* find(int64_t target) const {
    return std::partition_point(entries_.data(), entries_.data() + size_,
                                [=](const Entry& entry) { return entry.target < target; });
  }

 private:
  void sort_by_counting(int64_t bound) {
    const LocalScratch<int64_t> starts(bound + 1);
    const LocalScratch<Entry> unsorted(size_);
    std::copy_n(entries_.data(), size_, unsorted.data());
    std::fill_n(starts.data(), bound + 1, 0);
    for (int64_t entry = 0; entry < size_; ++entry) ++starts[unsorted[entry].target + 1];
    std::partial_sum(starts.data(), starts.data() + bound, starts.data());
    for (int64_t entry = 0; entry < size_; ++entry) entries_[starts[unsorted[entry].target]++] = unsorted[entry];
  }

  LocalScratch<Entry> entries_;
  int64_t size_ = 0;
};

template <class T>
[[gnu::flatten]] void add_group(const RowGroups::Entry* first, const RowGroups::Entry* last, const T* source, T* target,
                                int64_t width, float scale, float* sums) {
  for_each_vector(width, [=](int64_t index, auto lanes) { store(sums + index, load(target + index, lanes)); });
  for (; first != last; ++first) {
    const T* row = source + (first->source * width);
    for_each_vector(width, [=](int64_t index, auto lanes) {
      store(sums + index, load(sums + index) + (load(row + index, lanes) * scale));
    });
  }
  for_each_vector(width, [=](int64_t index, auto lanes) { store(target + index, load(sums + index), lanes); });
}

// Target rows [begin, end) of one outer slice.
template <class T>
void add_row_range(const AddRowsParams& params, const RowGroups& groups, int64_t outer, int64_t begin, int64_t end) {
  const int64_t width = params.width;
  const T* source = static_cast<const T*>(params.source) + (outer * params.count * width);
  T* target = static_cast<T*>(params.target) + (outer * params.index.bound * width);
  const LocalScratch<float> sums(round_up(width, kLanes));
  if (params.from_zero) std::memset(target + (begin * width), 0, (end - begin) * width * sizeof(T));
  const RowGroups::Entry* stop = groups.find(end);
  for (const RowGroups::Entry* first = groups.find(begin); first != stop;) {
    const RowGroups::Entry* last = first + 1;
    while (last != stop && last->target == first->target) ++last;
    const float scale = params.averages ? params.scale / static_cast<float>(last - first) : params.scale;
    add_group(first, last, source, target + (first->target * width), width, scale, sums.data());
    first = last;
  }
}

}  // namespace

void gather_elements(const IndexedLoop& loop, int64_t element_size, const void* indexed, void* dense) {
  const Stretches stretches(loop);
  const auto* source = static_cast<const char*>(indexed);
  auto* target = static_cast<char*>(dense);
  if (constexpr int64_t kLongStretch = 8 * kGrainElements; stretches.length >= kLongStretch) {
    return walk(stretches.loop, 0, stretches.count(), [&](int64_t from, int64_t to) {
      parallel_for(stretches.length, kGrainElements, [&](int64_t begin, int64_t end) {
        std::memcpy(target + ((to + begin) * element_size), source + ((from + begin) * element_size),
                    (end - begin) * element_size);
      });
    });
  }
  dispatch_move(element_size, stretches.length, [&](auto move) {
    parallel_for(stretches.count(), grain_for(stretches.length), [&](int64_t begin, int64_t end) {
      walk(stretches.loop, begin, end, [=](int64_t from, int64_t to) { move(target, to, source, from); });
    });
  });
}

void scatter_elements(const IndexedLoop& loop, int64_t element_size, void* indexed, int64_t size, const void* dense) {
  const Stretches stretches(loop);
  dispatch_move(element_size, stretches.length, [&](auto move) {
    walk_to_write(stretches, size, [=](int64_t to, int64_t from) {
      move(static_cast<char*>(indexed), to, static_cast<const char*>(dense), from);
    });
  });
}

void reduce_into_elements(const IndexedLoop& loop, ScatterReduction reduction, DType dtype, void* indexed, int64_t size,
                          const void* dense) {
  constexpr int64_t kCostOfHashing = 64;
  const bool only_adds = reduction.kind == ScatterReduction::Kind::Sum && reduction.includes_target;
  dispatch_compute_type(dtype, [&]<class T>(T) {
    const auto* source = static_cast<const T*>(dense);
    if constexpr (std::is_same_v<T, float>) {
      reduce_into_floats(loop, reduction, static_cast<float*>(indexed), size, source);
    } else if (only_adds && element_count(loop) * kCostOfHashing < size) {
      add_to_few_halves(loop, static_cast<T*>(indexed), source);
    } else {
      const LocalScratch<float> wide(size);
      convert(wide.data(), DType::Float32, 1, indexed, dtype, 1, size);
      reduce_into_floats(loop, reduction, wide.data(), size, source);
      convert(indexed, dtype, 1, wide.data(), DType::Float32, 1, size);
    }
  });
}

void add_rows(const AddRowsParams& params) {
  const RowGroups groups(params);
  const int64_t rows = params.index.bound;
  if (rows == 0 || params.width == 0) return;
  const int64_t work = (params.count + (params.from_zero ? rows : 0)) * params.width;
  const int64_t grain = ceil_div(rows * kGrainElements, std::max<int64_t>(work, 1));
  dispatch_compute_type(params.dtype, [&]<class T>(T) {
    parallel_for(params.outer * rows, grain, [&](int64_t begin, int64_t end) {
      for (int64_t outer = begin / rows; outer * rows < end; ++outer) {
        add_row_range<T>(params, groups, outer, std::max<int64_t>(begin - (outer * rows), 0),
                         std::min(end - (outer * rows), rows));
      }
    });
  });
}

}  // namespace npu::kernels
