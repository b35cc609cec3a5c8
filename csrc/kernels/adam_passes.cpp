#include "kernels/adam_passes.h"

#include "kernels/parallel.h"
#include "kernels/registers.h"
#include "kernels/simd_math.h"

namespace npu::kernels {
namespace {

// A pass's arguments and then its result: one of kArrayLetters, or a digit for one of the numbers.
struct PassPattern {
  std::string_view function;
  std::string_view operands;
};

constexpr std::string_view kArrayLetters = "pgmvd";  // parameter, gradient, mean, mean square and denominator
constexpr PassPattern kAdamW[] = {{"mul", "p0p"}, {"lerp", "mg1m"}, {"mul", "v2v"},  {"addcmul", "vgg3v"},
                                  {"sqrt", "vd"}, {"div", "d4d"},   {"add", "d56d"}, {"addcdiv", "pmd7p"}};

struct AdamItem {
  int64_t elements = 0;
  DType dtype = DType::Float32;
  std::array<void*, kArrayLetters.size()> arrays{};
  std::array<float, 8> numbers{1};  // Adam lacks the first pass

  bool bind(char letter, const Operand& operand) {
    const size_t array = kArrayLetters.find(letter);
    if (array == std::string_view::npos) {
      numbers[letter - '0'] = operand.real;
      return operand.data == nullptr;
    }
    if (arrays[array] == nullptr && std::ranges::count(arrays, operand.data) == 0) arrays[array] = operand.data;
    return operand.data != nullptr && operand.data == arrays[array] && operand.dtype == dtype;
  }

  bool bind(const PassPattern& pattern, const Step& step, const ElementwiseLoop& loop) {
    for (int index = 0; index < step.function->arity; ++index) {
      if (!bind(pattern.operands[index], loop.operands[step.arguments[index]])) return false;
    }
    return bind(pattern.operands.back(), loop.operands[step.output]);
  }
};

template <class T>
NPU_INLINE void store_past_cache(T* target, Vec x) {
#if defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>) {
    asm volatile("vmovntps %1, %0" : "=m"(*reinterpret_cast<Vec*>(target)) : "v"(x));
    return;
  }
#endif
  store(target, x);
}

NPU_INLINE void finish_stores_past_cache() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// As if it were stored, which also keeps a product from being fused into a later pass's sum.
template <class T>
NPU_INLINE Vec pass_result(Vec x) {
  return rounded_to<T>(opaque(x));
}

template <class T>
[[gnu::flatten]] void run_adam_item(const AdamItem& item, int64_t begin, int64_t end) {
  const auto array = [&](char letter) { return static_cast<T*>(item.arrays[kArrayLetters.find(letter)]) + begin; };
  // The denominator is a temporary, so a large one need not be fetched before it is written.
  const bool streams = item.elements >= (1 << 17) && reinterpret_cast<uintptr_t>(array('d')) % sizeof(Vec) == 0;
  for_each_vector(end - begin, [p = array('p'), g = array('g'), m = array('m'), v = array('v'), d = array('d'),
                                numbers = item.numbers, streams](int64_t at, auto lanes) {
    const auto number = [&](int index) { return splat(numbers[index]); };
#pragma GCC unroll 4
    for (const T* each : {p, g, m, v}) __builtin_prefetch(each + at + (1024 / sizeof(T)));
    const Vec gradient = load(g + at, lanes);
    const Vec decayed = pass_result<T>(load(p + at, lanes) * number(0));
    const Vec mean = pass_result<T>(lerp(load(m + at, lanes), gradient, number(1)));
    const Vec faded = pass_result<T>(load(v + at, lanes) * number(2));
    const Vec square = pass_result<T>(addcmul(faded, gradient, gradient, number(3)));
    const Vec root = pass_result<T>(pass_result<T>(sqrt(square)) / number(4));
    const Vec denominator = pass_result<T>(root + number(5));
    store(m + at, mean, lanes);
    store(v + at, square, lanes);
    streams&& lanes == kLanes ? store_past_cache(d + at, denominator) : store(d + at, denominator, lanes);
    store(p + at, addcdiv(decayed, mean, denominator, number(7)), lanes);
  });
  finish_stores_past_cache();
}

}  // namespace

size_t run_adam_passes(std::span<const ListPass> passes) {
  const auto name_of = [](const ListPass& pass) { return pass.step.function->name; };
  const std::span patterns = std::span(kAdamW).subspan(name_of(passes.front()) == kAdamW[0].function ? 0 : 1);
  if (passes.size() < patterns.size() ||
      !std::ranges::equal(patterns, passes.first(patterns.size()), {}, &PassPattern::function, name_of)) {
    return 0;
  }
  std::vector<AdamItem> items;
  for (size_t index = 0; index < passes.front().loops.size(); ++index) {
    const ElementwiseLoop& first = passes.front().loops[index];
    if (first.shape.elements() == 0) continue;
    AdamItem item{first.shape.elements(), first.operands[passes.front().step.output].dtype};
    for (size_t pass = 0; pass < patterns.size(); ++pass) {
      if (!item.bind(patterns[pass], passes[pass].step, passes[pass].loops[index])) return 0;
    }
    if (item.numbers[6] != 1) return 0;
    items.push_back(item);
  }
  parallel_over_items(
      items, [](const AdamItem& item) { return item.elements; },
      [](const AdamItem& item) {
        constexpr int64_t kUnit = 64;  // so that threads share no cache line
        parallel_for(ceil_div(item.elements, kUnit), grain_for(4 * kUnit), [&](int64_t first, int64_t last) {
          dispatch_compute_type(item.dtype, [&]<class T>(T) {
            run_adam_item<T>(item, first * kUnit, std::min(item.elements, last * kUnit));
          });
        });
      });
  return patterns.size();
}

}  // namespace npu::kernels
