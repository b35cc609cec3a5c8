#include "kernels/random.h"

#include <cmath>

#include "kernels/parallel.h"
#include "kernels/philox.h"
#include "kernels/registers.h"
#include "kernels/simd_bytes.h"
#include "kernels/simd_math.h"

namespace npu::kernels {
namespace {

// A draw costs about as much as streaming this many elements.
constexpr int64_t kDrawCost = 4;

// Calls `body(first, count, words)` for each block of [0, size), with that block's random words.
template <class Body>
void for_each_block(int64_t size, PhiloxKey key, const Body& body) {
  parallel_for(ceil_div(size, kPhiloxBlock), grain_for(kPhiloxBlock * kDrawCost), [&](int64_t begin, int64_t end) {
    alignas(64) uint32_t words[kPhiloxBlock];
    for (int64_t block = begin; block < end; ++block) {
      philox_block(key, block, words);
      body(block * kPhiloxBlock, std::min(kPhiloxBlock, size - (block * kPhiloxBlock)), words);
    }
  });
}

// Calls `body(index, count, words)` for each vector of [0, size).
template <class Body>
void for_each_draw(int64_t size, PhiloxKey key, const Body& body) {
  for_each_block(size, key, [&](int64_t first, int64_t length, const uint32_t* words) {
    for_each_vector(length, [&](int64_t index, auto count) { body(first + index, count, load_words(words + index)); });
  });
}

// Fuses on no instruction set, since only some could and the last bit would differ.
NPU_INLINE Vec unfused_product(Vec a, Vec b) { return opaque(a * b); }

template <class... Rest>
NPU_INLINE Vec unfused_polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return unfused_product(unfused_polynomial(x, rest...), x) + c0;
  }
}

// sqrt(-2 ln u) for u uniform in (0, 1], by the series that simd_math.h's log uses.
NPU_INLINE Vec rayleigh(BitsVec words) {
  const auto bits = (BitsVec)((__builtin_convertvector((IntVec)(words >> 1), Vec) + 0.5F) * 0x1p-31F);
  const IntVec exponent = (IntVec)(bits - 0x3f3504f3U) >> 23;
  const auto m = (Vec)(bits - ((BitsVec)exponent << 23));
  const Vec s = (1.0F - m) / (1.0F + m);
  const Vec series = unfused_product(s, unfused_polynomial(s * s, 4.0F, 4.0F / 3, 4.0F / 5, 4.0F / 7, 4.0F / 9));
  return sqrt(series - unfused_product(__builtin_convertvector(exponent, Vec), splat(1.38629436F)));
}

struct Direction {
  Vec x;
  Vec y;
};

// A uniform point on the unit circle: 24 bits give an angle within 45 degrees of the x axis, and two more reflect it.
NPU_INLINE Direction direction(BitsVec words) {
  const Vec angle = (unit_uniform(words) - 0.5F) * 1.57079633F;
  const Vec square = angle * angle;
  const Vec sine = angle * unfused_polynomial(square, 1.0F, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880);
  const Vec cosine = unfused_polynomial(square, 1.0F, -1.0F / 2, 1.0F / 24, -1.0F / 720, 1.0F / 40320);
  const auto reflected = (Vec)((BitsVec)cosine ^ (words << 31));
  const IntVec swapped = (words & 2U) != 0;
  return {swapped ? sine : reflected, swapped ? reflected : sine};
}

// A product and not a selection, so that a dropped NaN stays NaN, as in PyTorch.
NPU_INLINE Vec drop(Vec x, IntVec keep, float scale) { return x * (keep ? splat(scale) : Vec{}); }

}  // namespace

void fill_uniform(const RandomFill& fill, float low, float high) {
  dispatch_compute_type(fill.dtype, [&]<class T>(T) {
    const Vec bottom = rounded_to<T>(splat(low));
    const Vec top = rounded_to<T>(splat(high));
    for_each_draw(fill.size, fill.key, [&](int64_t index, auto count, BitsVec words) {
      const Vec value = rounded_to<T>(unfused_product(unit_uniform(words), splat(high - low)) + low);
      // What rounds up to the top wraps to the bottom, which rounding left with half its share.
      store(static_cast<T*>(fill.data) + index, value < top ? value : bottom, count);
    });
  });
}

// Box-Muller: the two halves of a block give the radii and the directions of 32 pairs.
void fill_normal(const RandomFill& fill, float mean, float deviation) {
  constexpr int64_t kPairs = kPhiloxBlock / 2;
  dispatch_compute_type(fill.dtype, [&]<class T>(T) {
    for_each_block(fill.size, fill.key, [&](int64_t first, int64_t length, const uint32_t* words) {
      alignas(64) float values[kPhiloxBlock];
      for (int64_t pair = 0; pair < kPairs; pair += kLanes) {
        const Vec radius = rayleigh(load_words(words + pair)) * deviation;
        const Direction unit = direction(load_words(words + kPairs + pair));
        store(values + pair, unfused_product(radius, unit.x) + mean);
        store(values + kPairs + pair, unfused_product(radius, unit.y) + mean);
      }
      T* target = static_cast<T*>(fill.data) + first;
      for_each_vector(length, [&](int64_t index, auto count) { store(target + index, load(values + index), count); });
    });
  });
}

void fill_bernoulli(const RandomFill& fill, double probability) {
  const Bernoulli bernoulli(probability);
  if (!is_compute_type(fill.dtype)) {
    return for_each_draw(fill.size, fill.key, [&](int64_t index, auto count, BitsVec words) {
      store_flags(static_cast<uint8_t*>(fill.data) + index, bernoulli(words), count);
    });
  }
  dispatch_compute_type(fill.dtype, [&]<class T>(T) {
    for_each_draw(fill.size, fill.key, [&](int64_t index, auto count, BitsVec words) {
      store(static_cast<T*>(fill.data) + index, bernoulli(words) ? splat(1.0F) : Vec{}, count);
    });
  });
}

void dropout(const DropoutParams& params, double keep_probability, PhiloxKey key, uint8_t* mask) {
  const Bernoulli bernoulli(keep_probability);
  dispatch_compute_type(params.dtype, [&]<class T>(T) {
    for_each_draw(params.size, key, [=](int64_t index, auto count, BitsVec words) {
      const IntVec keep = bernoulli(words);
      const Vec x = load(static_cast<const T*>(params.input) + index, count);
      store(static_cast<T*>(params.output) + index, drop(x, keep, params.scale), count);
      store_flags(mask + index, keep, count);
    });
  });
}

void apply_dropout_mask(const DropoutParams& params, const uint8_t* mask) {
  dispatch_compute_type(params.dtype, [&]<class T>(T) {
    parallel_for(params.size, kGrainElements, [&](int64_t begin, int64_t end) {
      const T* input = static_cast<const T*>(params.input) + begin;
      T* output = static_cast<T*>(params.output) + begin;
      const uint8_t* flags = mask + begin;
      for_each_vector(end - begin, [=, scale = params.scale](int64_t index, auto count) {
        store(output + index, drop(load(input + index, count), load_flags(flags + index, count), scale), count);
      });
    });
  });
}

}  // namespace npu::kernels
