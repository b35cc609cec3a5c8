#include <algorithm>

#include "kernels/gemm/tile.h"
#include "kernels/gemm/transpose.h"

namespace npu::kernels {
namespace {

using WholeVector = std::integral_constant<int64_t, kLanes>;

// A source is a set of lines, each contiguous in memory. read() gives `count` words of one, then zeros.
template <class T>
struct WidenedLines {
  const T* data;
  int64_t stride;

  template <class Count>
  NPU_INLINE Vec read(int64_t line, int64_t index, Count count) const {
    return load(data + (line * stride) + index, count);
  }
};

// Pairs of neighbours within a line of `length` values.
struct PairsAlongLines {
  const BFloat16* data;
  int64_t stride;
  int64_t length;

  template <class Count>
  NPU_INLINE Vec read(int64_t line, int64_t index, Count /*count*/) const {
    const BFloat16* first = data + (line * stride) + (2 * index);
    return load_pairs(first, length - (2 * index));
  }
};

// Pairs from two neighbouring lines, of `lines` in all.
struct PairsAcrossLines {
  const BFloat16* data;
  int64_t stride;
  int64_t lines;

  template <class Count>
  NPU_INLINE Vec read(int64_t line, int64_t index, Count count) const {
    const BFloat16* first = data + (2 * line * stride) + index;
    const Vec second = (2 * line) + 1 < lines ? load(first + stride, count) : Vec{};
    return high_halves(load(first, count), second);
  }
};

// Where the packed words go. Index i of a row is in panel i / kTileColumns.
struct Target {
  float* data;
  int64_t stride;
  int64_t panel_stride = kTileColumns;

  NPU_INLINE float* at(int64_t row, int64_t index) const {
    const auto position = static_cast<uint64_t>(index);
    return data + (row * stride) + (position / kTileColumns * panel_stride) + (position % kTileColumns);
  }
};

// Over `lines` lines of `length` words. Short lines are not worth it.
template <class Source>
NPU_INLINE Lookahead look_ahead(const Source& source, int64_t first, int64_t lines, int64_t length, int64_t steps) {
  if (lines <= 0 || length <= kTileColumns) return {};
  const DType dtype = sizeof(*source.data) == 4 ? DType::Float32 : DType::Float16;
  const int64_t across = std::is_same_v<Source, PairsAcrossLines> ? 2 : 1;
  const int64_t along = std::is_same_v<Source, PairsAlongLines> ? 2 : 1;
  return {Matrix{source.data, dtype, source.stride}.from(first * across, 0), lines * across, length * along, steps};
}

template <class Source>
void copy_lines(const Source source, int64_t lines, int64_t length, const Target target) {
  constexpr int64_t kLinesAhead = 8;
  Lookahead later_lines = look_ahead(source, kLinesAhead, lines - kLinesAhead, length, lines - kLinesAhead);
  for (int64_t line = 0; line < lines; ++line) {
    later_lines.step();
    int64_t index = 0;
    for (; index + kTileColumns <= length; index += kTileColumns) {
      float* panel = target.at(line, index);
#pragma GCC unroll 4
      for (int64_t lane = 0; lane < kTileColumns; lane += kLanes) {
        store(panel + lane, source.read(line, index + lane, WholeVector{}));
      }
    }
    for (; index < length; index += kLanes) {
      store(target.at(line, index), source.read(line, index, std::min(kLanes, length - index)));
    }
  }
}

template <class Source>
void transpose_lines(const Source source, int64_t lines, int64_t length, const Target target) {
  int64_t first = 0;
  // Whole cache lines of the target at a time, or else each would come to the L1 cache several times.
  constexpr int64_t kLineWords = 16;
  for (; first + kLineWords <= lines && length >= kLanes; first += kLineWords) {
    Lookahead next_lines = look_ahead(source, first + kLineWords, std::min(kLineWords, lines - first - kLineWords),
                                      length, ceil_div(length, kLanes));
    for (int64_t start = 0; start < length; start += kLanes) {
      const int64_t index = std::min(start, length - kLanes);  // the last overlaps
      next_lines.step();
      for (int64_t top = first; top < first + kLineWords; top += kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int64_t line = 0; line < kLanes; ++line) square[line] = source.read(top + line, index, WholeVector{});
        transpose_square(square);
        float* corner = target.at(index, top);
#pragma GCC unroll 16
        for (int64_t row = 0; row < kLanes; ++row, corner = opaque(corner + target.stride)) store(corner, square[row]);
      }
    }
  }
  for (; first < lines; first += kLanes) {
    const int64_t height = std::min(kLanes, lines - first);
    Lookahead next_lines =
        look_ahead(source, first + kLanes, std::min(kLanes, lines - first - kLanes), length, ceil_div(length, kLanes));
    for (int64_t index = 0; index < length; index += kLanes) {
      const int64_t width = std::min(kLanes, length - index);
      float* corner = target.at(index, first);
      next_lines.step();
      if (height == kLanes && width == kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int64_t line = 0; line < kLanes; ++line) square[line] = source.read(first + line, index, WholeVector{});
        transpose_square(square);
#pragma GCC unroll 16
        for (int64_t row = 0; row < kLanes; ++row) store(corner + (row * target.stride), square[row]);
      } else {
        Vec square[kLanes];
        for (int64_t line = 0; line < kLanes; ++line) {
          square[line] = line < height ? source.read(first + line, index, width) : Vec{};
        }
        transpose_square(square);
        for (int64_t row = 0; row < width; ++row) store(corner + (row * target.stride), square[row]);
      }
    }
  }
}

// Which of the source's indices a word pairs.
enum class Pairing : uint8_t { None, Rows, Columns };

template <class T>
void gather_words(const Matrix& source, int64_t rows, int64_t columns, Pairing pairing, const Target target) {
  const auto element = [&](int64_t row, int64_t column) {
    if (row >= rows || column >= columns) return 0U;
    const T value = static_cast<const T*>(source.data)[(row * source.row_stride) + (column * source.column_stride)];
    return std::bit_cast<uint32_t>(to_float(value));
  };
  const int64_t down = pairing == Pairing::Rows ? 1 : 0;
  const int64_t across = pairing == Pairing::Columns ? 1 : 0;
  const int64_t width = round_up((columns + across) >> across, kLanes);
  for (int64_t row = 0; (row << down) < rows; ++row) {
    for (int64_t column = 0; column < width; ++column) {
      uint32_t word = element(row << down, column << across);
      if (pairing != Pairing::None) word = (word >> 16) | element((row << down) + down, (column << across) + across);
      std::memcpy(target.at(row, column), &word, sizeof word);
    }
  }
}

void pack(const Matrix& source, int64_t rows, int64_t columns, Pairing pairing, const Target target) {
  const bool by_rows = source.column_stride == 1 || (columns == 1 && source.row_stride != 1);
  if (!by_rows && source.row_stride != 1 && rows != 1) {
    return dispatch_compute_type(source.dtype,
                                 [&]<class T>(T) { gather_words<T>(source, rows, columns, pairing, target); });
  }
  const int64_t lines = by_rows ? rows : columns;
  const int64_t length = by_rows ? columns : rows;
  const int64_t stride = by_rows ? source.row_stride : source.column_stride;
  const auto arrange = [&](auto reader, int64_t word_lines, int64_t word_length) {
    if (by_rows) return copy_lines(reader, word_lines, word_length, target);
    transpose_lines(reader, word_lines, word_length, target);
  };
  if constexpr (kMayMultiplyPairs) {
    const auto* data = static_cast<const BFloat16*>(source.data);
    if (pairing == (by_rows ? Pairing::Columns : Pairing::Rows)) {
      return arrange(PairsAlongLines{data, stride, length}, lines, ceil_div(length, 2));
    }
    if (pairing != Pairing::None) return arrange(PairsAcrossLines{data, stride, lines}, ceil_div(lines, 2), length);
  }
  dispatch_compute_type(source.dtype, [&]<class T>(T) {
    arrange(WidenedLines<T>{static_cast<const T*>(source.data), stride}, lines, length);
  });
}

}  // namespace

void pack_left(const Matrix& source, int64_t rows, int64_t depth, Word word, float* target, int64_t stride) {
  pack(source, rows, depth, word == Word::Float ? Pairing::None : Pairing::Columns, {target, stride});
}

void pack_right(const Matrix& source, int64_t depth, int64_t columns, Word word, float* target, int64_t stride) {
  pack(source, depth, columns, word == Word::Float ? Pairing::None : Pairing::Rows, {target, stride});
}

void pack_panels(const Matrix& source, int64_t depth, int64_t columns, Word word, float* target, int64_t panel_words) {
  pack(source, depth, columns, word == Word::Float ? Pairing::None : Pairing::Rows,
       {target, kTileColumns, std::max(panel_words, words_in(depth, word)) * kTileColumns});
}

}  // namespace npu::kernels
