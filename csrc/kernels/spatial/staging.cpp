#include "kernels/spatial/staging.h"

#include "kernels/gemm/transpose.h"
#include "kernels/registers.h"

namespace npu::kernels::spatial {
namespace {

using Whole = std::integral_constant<int64_t, kLanes>;

// Taking some of each pixel's channels leaves gaps, at which the hardware's prefetcher stops.
constexpr int64_t kItemsAhead = 16;

template <class T, class Count>
NPU_INLINE void put(T* target, Vec x, Count count) {
  if constexpr (std::is_same_v<T, int64_t>) {
    using LongVec = int64_t __attribute__((vector_size(kLanes * 8)));
    const LongVec wide = __builtin_convertvector((IntVec)x, LongVec);
    std::memcpy(target, &wide, count * sizeof(int64_t));
  } else {
    store(target, x, count);
  }
}

// Walks the staged items in the order that they have in memory, where a row may continue the one before.
template <class Float>
struct ItemCursor {
  Float* item;
  int64_t left;
  int64_t items, item_pitch, row_skip;

  ItemCursor(Float* first, const Block& block)
      : item(first),
        left(block.items),
        items(block.items),
        item_pitch(block.item_pitch),
        row_skip(block.row_pitch - (block.items * block.item_pitch)) {}

  NPU_INLINE Float* next() {
    Float* current = item;
    item += item_pitch;
    if (--left == 0) {
      left = items;
      item += row_skip;
    }
    return current;
  }
};

// Calls `body(offset, count)` on each vector's worth of consecutive items.
template <class Body>
NPU_INLINE void for_each_strip(const Block& block, const Body& body) {
  const bool joined = block.row_stride == block.items;
  const int64_t lines = joined ? 1 : block.rows;
  const int64_t length = joined ? block.rows * block.items : block.items;
  for (int64_t line = 0; line < lines; ++line) {
    const int64_t start = line * block.row_stride;
    for_each_vector(length,
                    [&](int64_t item, auto count) __attribute__((always_inline)) { body(start + item, count); });
  }
}

template <class T, class Lanes, class Room>
void stage_transposed(const Block block, const T* data, Lanes lanes, Room room, float* staged) {
  ItemCursor cursor(staged, block);
  for_each_strip(block, [&](int64_t offset, auto count) __attribute__((always_inline)) {
    Vec tile[kLanes];
    const T* source = data + offset;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane, source = opaque(source + block.lane_stride)) {
      tile[lane] = lane < lanes ? opaque(load(source, count)) : Vec{};
    }
    transpose_square(tile);
#pragma GCC unroll 16
    for (int item = 0; item < kLanes; ++item) {
      if (item < count) store(cursor.next(), tile[item], room);
    }
  });
}

template <class T, class Lanes>
void unstage_transposed(const Block block, T* data, Lanes lanes, Vec bias, const float* staged) {
  ItemCursor cursor(staged, block);
  for_each_strip(block, [&](int64_t offset, auto count) __attribute__((always_inline)) {
    Vec tile[kLanes];
#pragma GCC unroll 16
    for (int item = 0; item < kLanes; ++item) {
      tile[item] = item < count ? load(cursor.next()) : Vec{};
      if constexpr (!std::is_same_v<T, int64_t>) tile[item] += bias;
    }
    transpose_square(tile);
    T* target = data + offset;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane, target = opaque(target + block.lane_stride)) {
      if (lane < lanes) put(target, tile[lane], count);
    }
  });
}

// Calls `body(offset in the data, offset in the staged copy)` on each item.
template <class Body>
NPU_INLINE void for_each_item(const Block& block, const Body& body) {
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t item = 0; item < block.items; ++item) {
      body((row * block.row_stride) + (item * block.item_stride), (row * block.row_pitch) + (item * block.item_pitch));
    }
  }
}

// Makes the items the axis that is consecutive in memory, if one is.
void orient(Block& block) {
  if (block.items == 1 || (block.rows > 1 && block.row_stride == 1)) {
    std::swap(block.rows, block.items);
    std::swap(block.row_stride, block.item_stride);
    std::swap(block.row_pitch, block.item_pitch);
  }
}

bool is_transposed(const Block& block) { return block.lane_stride != 1 && block.item_stride == 1; }

template <class T>
void stage_as(const Block block, float* staged) {
  const T* data = static_cast<const T*>(block.data);
  const int64_t padded = std::min({round_up(block.lanes, kLanes), block.item_pitch, block.row_pitch});
  if (is_transposed(block)) {
    for_each_vector(block.lanes, [&](int64_t lane, auto lanes) {
      const T* source = data + (lane * block.lane_stride);
      if constexpr (std::is_same_v<decltype(lanes), Whole>) {
        stage_transposed(block, source, lanes, lanes, staged + lane);
      } else {
        stage_transposed(block, source, lanes, padded - lane, staged + lane);
      }
    });
  } else if (block.lane_stride == 1 && block.item_stride == block.lanes && block.item_pitch == block.lanes) {
    const int64_t length = block.items * block.lanes;
    for (int64_t row = 0; row < block.rows; ++row) {
      const T* from = data + (row * block.row_stride);
      float* to = staged + (row * block.row_pitch);
      for_each_vector(length, [&](int64_t index, auto count) { store(to + index, load(from + index, count), count); });
    }
  } else if (block.lane_stride == 1) {
    for_each_item(block, [&](int64_t from, int64_t to) {
      int64_t lane = 0;
      for (; lane + kLanes <= block.lanes; lane += kLanes) {
        store(staged + to + lane, load(data + from + lane));
        __builtin_prefetch(data + from + lane + (kItemsAhead * block.item_stride));
      }
      if (lane < block.lanes) store(staged + to + lane, load(data + from + lane, block.lanes - lane), padded - lane);
    });
  } else {
    for_each_item(block, [&](int64_t from, int64_t to) {
      for (int64_t lane = 0; lane < padded; ++lane) {
        staged[to + lane] = lane < block.lanes ? to_float(data[from + (lane * block.lane_stride)]) : 0;
      }
    });
  }
}

template <class T>
void unstage_as(const Block block, const float* staged, const float* bias) {
  T* data = static_cast<T*>(block.data);
  // Adding -0 changes no value, not even a zero's sign.
  const auto bias_at = [bias](int64_t lane, auto lanes) {
    return bias != nullptr ? load(bias + lane, lanes) : splat(-0.0F);
  };
  if (is_transposed(block)) {
    for_each_vector(block.lanes, [&](int64_t lane, auto lanes) {
      unstage_transposed(block, data + (lane * block.lane_stride), lanes, bias_at(lane, lanes), staged + lane);
    });
    return;
  }
  const auto for_each_result = [&](const auto& write) __attribute__((always_inline)) {
    for_each_item(block, [&](int64_t to, int64_t from) __attribute__((always_inline)) {
      for_each_vector(block.lanes, [&](int64_t lane, auto lanes) __attribute__((always_inline)) {
        Vec x = load(staged + from + lane);
        if constexpr (!std::is_same_v<T, int64_t>) x += bias_at(lane, lanes);
        write(data + to + (lane * block.lane_stride), x, lanes);
      });
    });
  };
  if (block.lane_stride == 1) {
    for_each_result([&](T* target, Vec x, auto lanes) {
      put(target, x, lanes);
      __builtin_prefetch(target + (kItemsAhead * block.item_stride), 1);
    });
    return;
  }
  for_each_result([&](T* target, Vec x, int64_t lanes) {
    T values[kLanes];
    put(values, x, Whole{});
    for (int64_t lane = 0; lane < lanes; ++lane) target[lane * block.lane_stride] = values[lane];
  });
}

NPU_INLINE void fill_floats(float* target, int64_t size, float value) {
  for_each_vector(size, [&](int64_t index, auto count) { store(target + index, splat(value), count); });
}

// The part of `run` that lies in [0, size), counted from the run's start.
Range inside(Range run, int64_t size) {
  const int64_t first = std::clamp<int64_t>(-run.first, 0, run.count);
  return {first, std::clamp(size - run.first, first, run.count) - first};
}

// `plane` describes one depth slice of one image, from its corner.
void gather_rectangle(Block plane, Range rows, Range items, float fill, float* staged) {
  const Range inner_rows = inside(rows, plane.rows);
  const Range inner_items = inside(items, plane.items);
  const int64_t pitch = plane.item_pitch;
  const int64_t right = inner_items.first + inner_items.count;
  for (int64_t row = 0; row < rows.count; ++row) {
    float* line = staged + (row * plane.row_pitch);
    if (row < inner_rows.first || row >= inner_rows.first + inner_rows.count) {
      fill_floats(line, items.count * pitch, fill);
    } else {
      fill_floats(line, inner_items.first * pitch, fill);
      fill_floats(line + (right * pitch), (items.count - right) * pitch, fill);
    }
  }
  if (inner_rows.count == 0 || inner_items.count == 0) return;
  plane.data = advance(
      plane.data, plane.dtype,
      ((rows.first + inner_rows.first) * plane.row_stride) + ((items.first + inner_items.first) * plane.item_stride));
  plane.rows = inner_rows.count;
  plane.items = inner_items.count;
  stage(plane, staged + (inner_rows.first * plane.row_pitch) + (inner_items.first * pitch));
}

Block plane_of(const Image& image, Range channels, const Extent& corner, int64_t staged_width, int64_t pitch) {
  return {.data = advance(image.data, image.dtype,
                          offset_of(corner, image.stride) + (channels.first * image.channel_stride)),
          .dtype = image.dtype,
          .rows = image.size[kHeight],
          .row_stride = image.stride[kHeight],
          .row_pitch = staged_width * pitch,
          .items = image.size[kWidth],
          .item_stride = image.stride[kWidth],
          .item_pitch = pitch,
          .lanes = channels.count,
          .lane_stride = image.channel_stride};
}

template <class Body>
void for_each_coordinate(const std::vector<Range>& runs, int64_t origin, const Body& body) {
  for (const Range run : runs) {
    for (int64_t index = 0; index < run.count; ++index) body(origin + run.first + index);
  }
}

}  // namespace

void stage(Block block, float* staged) {
  orient(block);
  dispatch_compute_type(block.dtype, [&]<class T>(T) { stage_as<T>(block, staged); });
}

void unstage(Block block, const float* staged, const float* bias) {
  orient(block);
  if (block.dtype == DType::Int64) return unstage_as<int64_t>(block, staged, nullptr);
  dispatch_compute_type(block.dtype, [&]<class T>(T) { unstage_as<T>(block, staged, bias); });
}

Window Window::dense(const Extent& size) {
  Window window;
  window.size = size;
  for (int axis = 0; axis < kAxes; ++axis) window.runs[axis] = {{0, size[axis]}};
  return window;
}

void gather(const Image& image, Range channels, const Extent& origin, const Window& window, float fill, float* staged,
            int64_t pitch) {
  const int64_t row_pitch = window.size[kWidth] * pitch;
  for_each_coordinate(window.runs[0], origin[0], [&](int64_t n) {
    for_each_coordinate(window.runs[kDepth], origin[kDepth], [&](int64_t d) {
      float* line = staged;
      staged += window.size[kHeight] * row_pitch;
      if (n >= image.size[0] || d < 0 || d >= image.size[kDepth]) return fill_floats(line, staged - line, fill);
      const Block plane = plane_of(image, channels, {n, d, 0, 0}, window.size[kWidth], pitch);
      for (const Range rows : window.runs[kHeight]) {
        float* corner = line;
        for (const Range items : window.runs[kWidth]) {
          gather_rectangle(plane, {origin[kHeight] + rows.first, rows.count},
                           {origin[kWidth] + items.first, items.count}, fill, corner);
          corner += items.count * pitch;
        }
        line += rows.count * row_pitch;
      }
    });
  });
}

void scatter(const Image& image, Range channels, const Box& box, const float* staged, const Extent& staged_size,
             int64_t pitch, const float* bias) {
  const Extent staged_stride = dense_strides(staged_size);
  for_each_index({box.size[0], box.size[kDepth], 1, 1}, [&](const Extent& index) {
    const Extent corner{box.origin[0] + index[0], box.origin[1] + index[1], box.origin[2], box.origin[3]};
    Block plane = plane_of(image, channels, corner, staged_size[kWidth], pitch);
    plane.rows = box.size[kHeight];
    plane.items = box.size[kWidth];
    unstage(plane, staged + (offset_of(index, staged_stride) * pitch),
            bias != nullptr ? bias + channels.first : nullptr);
  });
}

int64_t channels_per_pass(const Image& image, int64_t pixels) {
  constexpr int64_t kFirstLevelFloats = 6144;
  // Interleaved channels are taken several cache lines at a time, so that no line is fetched twice.
  const int64_t least = image.channel_stride == 1 ? 64 : kLanes;
  const int64_t fitting = kFirstLevelFloats / pixels / kLanes * kLanes;
  return std::min(std::max(least, fitting), round_up(image.channels, kLanes));
}

BoxGrid::BoxGrid(const Extent& grid, int64_t limit, int64_t widest) : grid_(grid) {
  for (int axis = kWidth; axis >= 0; --axis) {
    // A very flat box would be mostly halo.
    const int64_t longest = axis == kWidth && grid[kHeight] > 1 ? std::min(limit, widest) : limit;
    counts_[axis] = ceil_div(grid[axis], std::max<int64_t>(longest, 1));
    box_size_[axis] = ceil_div(grid[axis], counts_[axis]);
    limit /= box_size_[axis];
  }
}

Box BoxGrid::operator[](int64_t index) const {
  Box box{};
  for (int axis = kWidth; axis >= 0; --axis) {
    const Range range = piece_of(grid_[axis], box_size_[axis], index % counts_[axis]);
    box.origin[axis] = range.first;
    box.size[axis] = range.count;
    index /= counts_[axis];
  }
  return box;
}

}  // namespace npu::kernels::spatial
