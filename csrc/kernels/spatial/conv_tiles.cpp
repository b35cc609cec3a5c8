// Convolution on AMX, as a product of the filter and a copy of the patches. See Note [Products on AMX].

#include <atomic>

#include "kernels/amx/amx.h"
#include "kernels/copy.h"
#include "kernels/gemm/strategies.h"
#include "kernels/spatial/patches.h"

namespace npu::kernels::spatial {

#if defined(__AVX512F__)

namespace {

// Patches that a task copies for itself stay in its L2 cache, and so does a small filter.
constexpr int64_t kOwnPatchBytes = 384 << 10;
constexpr int64_t kSmallFilterBytes = 700 << 10;
// Smaller planes are joined, though their results must then be copied.
constexpr int64_t kLeastLonePlane = 192;

// The filter as outputs by depth, in the order of the patches. It is copied unless it lies so.
class FilterMatrix {
 public:
  FilterMatrix(const Filter& filter, bool taps_first) {
    LoopShape shape{3, {filter.taps, filter.inputs, filter.outputs}};
    LoopStrides strides{filter.tap_stride, filter.input_stride, filter.output_stride};
    if (taps_first ? filter.inputs > 1 : filter.taps == 1) {
      std::swap(shape.sizes[0], shape.sizes[1]);
      std::swap(strides[0], strides[1]);
    }
    matrix_ = {filter.data, filter.dtype, strides[2], strides[0]};
    if (shape.sizes[1] == 1 || strides[1] == shape.sizes[0] * strides[0]) return;
    const int64_t size = size_of(filter.dtype);
    const CopyParams params{shape,       copy_.emplace(shape.elements() * size).data(),
                            filter.data, {1, shape.sizes[0], depth_of(filter)},
                            strides,     size};
    copy({&params, 1});
    matrix_ = {copy_->data(), filter.dtype, depth_of(filter)};
  }

  const Matrix& matrix() const { return matrix_; }

 private:
  std::optional<Scratch<char>> copy_;
  Matrix matrix_;
};

// Pixels are cut into bands. A band of planar pixels is some rows of one image, or some whole images.
class TileConvolution {
 public:
  TileConvolution(const Layer& layer, bool is_planar)
      : layer_(layer),
        filter_(layer.filter),
        is_planar_(is_planar),
        depth_(depth_of(filter_)),
        size_(size_of(filter_.dtype)),
        plane_(dense_strides(layer.output.size)[0]),
        pixels_(volume(layer.output.size)),
        packed_floats_(amx::packed_floats(filter_.outputs, depth_, filter_.dtype)),
        bands_are_tasks_(packed_floats_ * 4 <= kSmallFilterBytes && pixels_ >= 128 * thread_count()),
        band_(choose_band()),
        bands_per_image_(is_planar && band_ < plane_ ? ceil_div(plane_, band_) : 0),
        bands_(bands_per_image_ > 0 ? layer.output.size[0] * bands_per_image_ : ceil_div(pixels_, band_)) {}

  bool run() {
    const amx::Side side = is_planar_ ? amx::Side::Left : amx::Side::Right;
    const auto pack = [&](float* target) {
      amx::pack_operand(FilterMatrix(filter_, !is_planar_).matrix(), filter_.outputs, depth_, side, target);
    };
    const StagedFilter staged(layer_, {kTileLayout, is_planar_ ? 1 : 0}, packed_floats_, pack, bands_are_tasks_);
    (is_planar_ ? packed_.left : packed_.right) = staged.data();
    std::optional<FilterMatrix> plain;
    weights_ = staged.data() != nullptr ? Matrix{nullptr, filter_.dtype} : plain.emplace(filter_, !is_planar_).matrix();
    std::atomic<bool> holds = true;
    share_items(bands_, bands_are_tasks_ ? bands_ : 1, [&](int64_t begin, int64_t end) {
      const Scratch<char> patches(size_ * (is_planar_ ? depth_ * pitch_of(band_) : band_ * pitch_of(depth_ + kLanes)));
      for (int64_t band = begin; band < end && holds; ++band) {
        if (!(is_planar_ ? multiply_planar(band, patches.data()) : multiply_interleaved(band, patches.data())))
          holds = false;
      }
    });
    return holds;
  }

 private:
  int64_t pitch_of(int64_t elements) const { return spread_stride(ceil_div(elements * size_, 4)) * 4 / size_; }

  int64_t choose_band() const {
    const int64_t most = bands_are_tasks_ ? std::min(std::max<int64_t>(kOwnPatchBytes / size_ / depth_, 96),
                                                     std::max<int64_t>(pixels_ / 4 / thread_count(), 96))
                                          : kSharedPatchFloats * 4 / size_ / depth_;
    if (!is_planar_) return even_piece(pixels_, most, 32);
    const Extent& size = layer_.output.size;
    if (plane_ > most) return even_piece(size[kHeight], most / size[kWidth], 1) * size[kWidth];
    return plane_ >= kLeastLonePlane ? plane_ : even_piece(size[0], most / plane_, 1) * plane_;
  }

  bool multiply_interleaved(int64_t band, char* patches) const {
    const Range pixels = piece_of(pixels_, band_, band);
    const int64_t pitch = pitch_of(depth_ + kLanes);
    parallel_for(pixels.count, grain_for(depth_), [&](int64_t begin, int64_t end) {
      copy_interleaved_patches(layer_, {pixels.first + begin, end - begin}, patches + (begin * pitch * size_),
                               filter_.dtype, pitch);
    });
    const Image& output = layer_.output;
    return amx::multiply({.m = pixels.count,
                          .n = filter_.outputs,
                          .k = depth_,
                          .a = {patches, filter_.dtype, pitch},
                          .b = weights_.transposed(),
                          .out = OutputMatrix{output.data, output.dtype, output.channels}.from(pixels.first, 0),
                          .addend = {layer_.bias},
                          .epilogue = layer_.epilogue},
                         threads_at_hand(), packed_);
  }

  bool multiply_planar(int64_t band, char* patches) const {
    const Image& output = layer_.output;
    const int64_t width = output.size[kWidth];
    const bool is_in_image = bands_per_image_ > 0;
    const Range images =
        is_in_image ? Range{band / bands_per_image_, 1} : piece_of(output.size[0], band_ / plane_, band);
    const Range pixels = is_in_image ? piece_of(plane_, band_, band % bands_per_image_) : Range{0, plane_};
    const int64_t columns = images.count * pixels.count;
    const int64_t pitch = pitch_of(columns);
    const int64_t channel_bytes = filter_.taps * pitch * size_;
    const int64_t batch = ceil_div(16 << 10, channel_bytes);  // stays in the L1 cache from its zeros to its last tap
    parallel_for(ceil_div(filter_.inputs, batch), 4, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const Range channels = piece_of(filter_.inputs, batch, index);
        char* target = patches + (channels.first * channel_bytes);
        if (layer_.transposed || layer_.sliding.padding != Extent{})
          std::memset(target, 0, channels.count * channel_bytes);
        for (int64_t image = 0; image < images.count; ++image) {
          copy_planar_patches(layer_, images.first + image, channels, {pixels.first / width, pixels.count / width},
                              target + (image * plane_ * size_), pitch);
        }
      }
    });
    const OutputMatrix out = OutputMatrix{output.data, output.dtype, output.channel_stride, 1, output.stride[0]}.from(
        0, pixels.first, images.first);
    GemmParams product{.m = filter_.outputs,
                       .n = columns,
                       .k = depth_,
                       .a = weights_,
                       .b = {patches, filter_.dtype, pitch},
                       .out = out,
                       .addend = {layer_.bias, DType::Float32, 1, 0},
                       .epilogue = layer_.epilogue};
    return images.count == 1 ? amx::multiply(product, threads_at_hand(), packed_)
                             : multiply_images(product, images.count);
  }

  // Those lie side by side in the patches, and the product is dealt out to them.
  bool multiply_images(GemmParams product, int64_t images) const {
    const OutputMatrix out = product.out;
    const Scratch<char> result(product.m * product.n * size_);
    product.out = {result.data(), out.dtype, product.n};
    product.epilogue = nullptr;
    if (!amx::multiply(product, threads_at_hand(), packed_)) return false;
    parallel_for(images, grain_for(product.m * plane_), [&](int64_t begin, int64_t end) {
      for (int64_t image = begin; image < end; ++image) {
        for (int64_t row = 0; row < product.m; ++row) {
          std::memcpy(out.from(row, 0, image).data, product.out.from(row, image * plane_).data, plane_ * size_);
        }
        if (layer_.epilogue != nullptr) layer_.epilogue->apply(out.from(0, 0, image).data, product.m, plane_);
      }
    });
    return true;
  }

  const Layer& layer_;
  const Filter& filter_;
  bool is_planar_;
  int64_t depth_, size_, plane_, pixels_, packed_floats_;
  bool bands_are_tasks_;
  int64_t band_, bands_per_image_, bands_;
  Matrix weights_;
  amx::PackedOperands packed_;
};

bool tiles_pay(const Layer& layer, bool is_planar) {
  const Filter& filter = layer.filter;
  const int64_t pixels = volume(layer.output.size);
  if (!amx::suits(pixels, filter.outputs, depth_of(filter), filter.dtype)) return false;
  // An epilogue would take the channels of a lone pixel as one row, and the planes as none.
  if (is_planar && dense_strides(layer.output.size)[0] == 1) return false;
  if (filter.taps == 1 && layer.input.size == layer.output.size) {
    // It is a product as it lies, but small planes are better joined.
    return is_planar && layer.output.size[0] > 1 && dense_strides(layer.output.size)[0] < kLeastLonePlane;
  }
  if (!winograd_pays(layer)) return filter.outputs >= 32;
  // Winograd needs a quarter of the products, but must transform the filter, and gains little with a stride.
  const bool has_few_pixels = filter.dtype == DType::Float16 && pixels <= 256;
  return filter.outputs >= 64 &&
         (filter.dtype == DType::BFloat16 || layer.sliding.stride[kWidth] > 1 || has_few_pixels);
}

}  // namespace

bool tiles_forward(Layer& layer) {
  Layer plain = layer;
  if (layer.transposed) {
    // Without a stride, it reads its taps backwards.
    if (layer.sliding.stride != Extent{1, 1, 1, 1}) return false;
    for (const int axis : {kHeight, kWidth}) {
      plain.sliding.padding[axis] *= -1;
      plain.sliding.dilation[axis] *= -1;
    }
  }
  const bool is_planar = !suits_interleaved_patches(layer);
  if (layer.filter.groups != 1 || !layer.is_flat() || (is_planar && !suits_planar_patches(layer)) ||
      !tiles_pay(layer, is_planar)) {
    return false;
  }
  layer.packed = nullptr;  // if the tiles decline, the vectors should not replace their copy on every call
  return TileConvolution(plain, is_planar).run();
}

#else

bool tiles_forward(Layer& /*layer*/) { return false; }

#endif

}  // namespace npu::kernels::spatial
