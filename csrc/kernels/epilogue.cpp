#include "kernels/epilogue.h"

#include "kernels/epilogue_stages.h"
#include "kernels/parallel.h"
#include "kernels/staging.h"

namespace npu::kernels {
namespace {

constexpr int64_t kEpilogueTile = 2048;

struct Coefficients {
  Vec centre, slope, offset;
};

// Everything before an activation other than ReLU, from the result to `target`.
template <class T, class Target>
[[gnu::flatten]] void scale_and_add(const Epilogue epilogue, int64_t first, int64_t rows, int64_t columns, Vec floor,
                                    Target* target, int64_t target_stride) {
  const int64_t channel = first / epilogue.plane % epilogue.channels;
  const T* result = static_cast<const T*>(epilogue.result) + first;
  const T* residual = epilogue.residual != nullptr ? static_cast<const T*>(epilogue.residual) + first : nullptr;
  const bool scales = epilogue.slope != nullptr;
  const int64_t stride = epilogue.row_length();
  const auto finish = [=](int64_t row, int64_t column, auto lanes, const Coefficients& map) {
    Vec x = load(result + (row * stride) + column, lanes);
    if (scales) x = ((x - map.centre) * map.slope) + map.offset;
    if (residual != nullptr) x = rounded_to<T>(x) + load(residual + (row * stride) + column, lanes);
    if constexpr (!std::is_same_v<T, Target>) x = rounded_to<T>(x);
    store(target + (row * target_stride) + column, max(floor, x), lanes);
  };
  if (epilogue.plane > 1 || !scales) {
    for (int64_t row = 0, at = channel; row < rows; ++row, at = at + 1 < epilogue.channels ? at + 1 : 0) {
      Coefficients map{};
      if (scales) map = {splat(epilogue.centre[at]), splat(epilogue.slope[at]), splat(epilogue.offset[at])};
      for_each_vector(columns, [&](int64_t column, auto lanes) { finish(row, column, lanes, map); });
    }
    return;
  }
  constexpr int64_t kRowsAtOnce = 8;
  for (int64_t top = 0; top < rows; top += kRowsAtOnce) {
    for_each_vector(columns, [=](int64_t column, auto lanes) {
      const int64_t at = channel + column;
      const Coefficients map{load(epilogue.centre + at, lanes), load(epilogue.slope + at, lanes),
                             load(epilogue.offset + at, lanes)};
      for (int64_t row = top; row < std::min(rows, top + kRowsAtOnce); ++row) finish(row, column, lanes, map);
    });
  }
}

template <class T>
void activate_in_tiles(const Epilogue& epilogue, int64_t first, int64_t rows, int64_t columns) {
  alignas(64) float tile[kEpilogueTile];
  const int64_t stride = epilogue.row_length();
  const bool has_long_runs = columns >= 8 * kLanes || columns == stride;  // or else the calls would take longest
  if (std::is_same_v<T, float> && epilogue.slope == nullptr && epilogue.residual == nullptr && has_long_runs) {
    if (columns == stride) columns *= std::exchange(rows, 1);
    for (float* row = static_cast<float*>(epilogue.result) + first; rows > 0; --rows, row += stride) {
      epilogue.activate(row, row, columns);
    }
    return;
  }
  if (epilogue.slope == nullptr && epilogue.residual == nullptr && columns >= kLanes && has_long_runs) {
    RowOperand operands[kMaxArity + 1];
    const int arity = epilogue.activation->arity;
    operands[0] = operands[arity] = {static_cast<T*>(epilogue.result) + first, epilogue.dtype, false, stride};
    std::array numbers = epilogue.numbers;
    for (int index = 1; index < arity; ++index) operands[index] = {&numbers[index - 1], DType::Float32, true, 0};
    return epilogue.activation->rows(operands, columns == stride ? Patch{rows * columns, 1} : Patch{columns, rows});
  }
  const int64_t widest = std::min(columns, kEpilogueTile);
  const int64_t tallest = kEpilogueTile / widest;
  for (int64_t top = 0; top < rows; top += tallest) {
    const int64_t height = std::min(tallest, rows - top);
    for (int64_t left = 0; left < columns; left += widest) {
      const int64_t width = std::min(widest, columns - left);
      const int64_t corner = first + (top * stride) + left;
      T* result = static_cast<T*>(epilogue.result) + corner;
      scale_and_add<T>(epilogue, corner, height, width, splat(-kInfinity), tile, width);
      if constexpr (std::is_same_v<T, float>) {
        if (width == stride) {
          epilogue.activate(result, tile, height * width);
          continue;
        }
      }
      epilogue.activate(tile, tile, height * width);
      for (int64_t row = 0; row < height; ++row) {
        for_each_vector(width, [&](int64_t column, auto lanes) {
          store(result + (row * stride) + column, load(tile + (row * width) + column, lanes), lanes);
        });
      }
    }
  }
}

}  // namespace

EpilogueStages::EpilogueStages(const Epilogue& epilogue)
    : whole_(epilogue), rest_{epilogue.result, epilogue.dtype, epilogue.channels} {
  const std::string_view name = epilogue.activation != nullptr ? epilogue.activation->name : "";
  if (name == "relu") {
    activation_ = Activation::Clamp;
  } else if (name == "hardswish") {
    activation_ = Activation::HardSwish;
  } else if (name == "clamp" && epilogue.numbers[0] < epilogue.numbers[1]) {
    activation_ = Activation::Clamp;
    low_ = epilogue.numbers[0];
    high_ = epilogue.numbers[1];
  } else {
    rest_.activation = epilogue.activation;
    rest_.numbers = epilogue.numbers;
  }
}

void Epilogue::apply(void* corner, int64_t rows, int64_t columns) const {
  static const ElementwiseFunction* const relu = find_elementwise("relu");
  dispatch_compute_type(dtype, [&]<class T>(T) {
    T* target = static_cast<T*>(corner);
    const int64_t first = target - static_cast<T*>(result);
    if (activation != nullptr && activation != relu) return activate_in_tiles<T>(*this, first, rows, columns);
    scale_and_add<T>(*this, first, rows, columns, splat(activation == relu ? 0.0F : -kInfinity), target, row_length());
  });
}

void Epilogue::activate(float* target, const float* source, int64_t count) const {
  alignas(64) float constants[kMaxArity - 1][kLanes];
  TileArgument<float> arguments[kMaxArity] = {{source, -1}};
  for (int index = 1; index < activation->arity; ++index) {
    store(constants[index - 1], splat(numbers[index - 1]));
    arguments[index] = {constants[index - 1], 0};
  }
  activation->real(target, arguments, count);
}

void Epilogue::apply_to_all(int64_t elements) const {
  const int64_t length = row_length();
  parallel_for(elements / length, grain_for(length),
               [&](int64_t begin, int64_t end) { apply(advance(result, dtype, begin * length), end - begin, length); });
}

void with_scaling(Epilogue epilogue, const ChannelScaling& scaling, const std::function<void(const Epilogue&)>& body) {
  if (scaling.mean.data == nullptr && scaling.scale.data == nullptr && scaling.shift.data == nullptr)
    return body(epilogue);
  const int64_t channels = epilogue.channels;
  const FloatParameter centre(scaling.mean, channels, 0);
  const FloatParameter variance(scaling.variance, channels, 1);
  const FloatParameter scale(scaling.scale, channels, 1);
  // Batch norm adds a plain zero, and a multiplication must keep the sign of one.
  const FloatParameter offset(scaling.shift, channels, scaling.mean.data != nullptr ? 0.0F : -0.0F);
  const LocalScratch<float> slope(channels);
  for_each_vector(channels, [&](int64_t index, int64_t lanes) {
    const Vec rstd = 1.0F / sqrt(load(variance.data() + index, lanes) + scaling.epsilon);
    store(&slope[index], rstd * load(scale.data() + index, lanes), lanes);
  });
  epilogue.centre = centre.data();
  epilogue.slope = slope.data();
  epilogue.offset = offset.data();
  body(epilogue);
}

}  // namespace npu::kernels
