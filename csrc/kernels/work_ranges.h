#pragma once

#include <atomic>
#include <optional>
#include <tuple>
#include <vector>

#include "kernels/types.h"

namespace npu::kernels {

// Deals the indices below a count, which fits 32 bits, to workers that gain from getting neighbours. Each starts with
// an equal range, and when that is used up takes the far half of the longest that is left.
class WorkRanges {
 public:
  WorkRanges(int64_t count, int64_t workers) : ranges_(workers) {
    for (int64_t worker = 0; worker < workers; ++worker) {
      ranges_[worker].span = span_of(count * worker / workers, count * (worker + 1) / workers);
    }
  }

  std::optional<int64_t> take(int64_t worker) {
    std::atomic<Span>& own = ranges_[worker].span;
    for (Span span = own; span.size() > 0;) {
      if (own.compare_exchange_weak(span, span_of(span.begin + 1, span.end))) return span.begin;
    }
    while (true) {
      std::atomic<Span>* longest = nullptr;
      Span span{};
      for (Range& range : ranges_) {
        if (const Span other = range.span; other.size() > span.size())
          std::tie(longest, span) = std::pair{&range.span, other};
      }
      if (longest == nullptr) return std::nullopt;
      const int64_t middle = span.begin + (span.size() / 2);
      if (longest->compare_exchange_strong(span, span_of(span.begin, middle))) {
        own = span_of(middle + 1, span.end);
        return middle;
      }
    }
  }

  // How many indices after its last one are still the worker's, unless another takes them.
  int64_t left_to(int64_t worker) const { return ranges_[worker].span.load().size(); }

 private:
  struct alignas(8) Span {
    uint32_t begin, end;

    int64_t size() const { return end - begin; }
  };

  struct alignas(64) Range {
    std::atomic<Span> span;
  };

  static Span span_of(int64_t begin, int64_t end) { return {static_cast<uint32_t>(begin), static_cast<uint32_t>(end)}; }

  std::vector<Range> ranges_;
};

}  // namespace npu::kernels
