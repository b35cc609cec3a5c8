// One product for each group of rows, of columns or of the depth. ATen's composite reads the offsets on the host.

#include "runtime/torch_versions.h"

#if NPU_TORCH_HAS_GROUPED_MM

#include <ATen/native/GroupedMMUtils.h>
#include <torch/library.h>

#include "aten/core/launch.h"
#include "aten/core/matrices.h"
#include "aten/core/operands.h"
#include "kernels/product_list.h"
#include "runtime/modes.h"

namespace npu::aten {
namespace {

// The offsets divide one of the sizes of `whole`, whose batches are the groups.
struct GroupedProduct {
  using Size = int64_t kernels::GemmParams::*;

  kernels::GemmParams whole;
  Size divided;
  const int32_t* ends;

  kernels::GemmParams part(int64_t group, int64_t begin, int64_t end) const {
    const auto start = [&](Size size) { return size == divided ? begin : 0; };
    const int64_t row = start(&kernels::GemmParams::m);
    const int64_t column = start(&kernels::GemmParams::n);
    const int64_t depth = start(&kernels::GemmParams::k);
    kernels::GemmParams part = whole;
    part.*divided = end - begin;
    part.batch = 1;
    part.a = whole.a.from(row, depth, group);
    part.b = whole.b.from(depth, column, group);
    part.out = whole.out.from(row, column, group);
    return part;
  }

  void operator()() const {
    std::vector<kernels::GemmParams> parts;
    int64_t begin = 0;
    for (int64_t group = 0; group < whole.batch; begin = ends[group++]) {
      if (ends[group] < begin || ends[group] > whole.*divided) {
        throw std::out_of_range(c10::str("expected offs to ascend from 0 to at most ", whole.*divided, ", but group ",
                                         group, " starts at ", begin, " and ends at ", ends[group]));
      }
      parts.push_back(part(group, begin, ends[group]));
    }
    if (divided != &kernels::GemmParams::k) {
      parts.push_back(part(0, begin, whole.*divided));
      parts.back().k = 0;  // what follows the last group becomes zero
    }
    kernels::gemm_each(parts);
  }
};

Tensor grouped_mm(const Tensor& a, const Tensor& b, const OptionalTensor& offs, const OptionalTensor& bias,
                  std::optional<c10::ScalarType> dtype) {
  require_tensors("_grouped_mm", {{"self", a}, {"mat2", b}});
  at::native::_grouped_mm_validate_inputs(a, b, offs, bias, dtype);
  Tensor out =
      at::native::create_grouped_gemm_output_tensor(a, b, offs, at::native::_resolve_grouped_mm_out_dtype(a, b, dtype));
  if (!offs || runtime::modes.strict) {  // the chip runs the composite
    at::native::_grouped_mm_fallback(a, b, offs, bias, dtype, out);
    return out;
  }
  const Tensor ends = offs->to(a.device()).contiguous();
  GroupedProduct product{.whole = {.m = a.size(-2),
                                   .n = b.size(-1),
                                   .k = std::min(a.size(-1), b.size(-2)),
                                   .batch = ends.numel(),
                                   .a = as_matrix(a, input_data(a)),
                                   .b = as_matrix(b, input_data(b)),
                                   .out = as_matrix(out, output_data(out))},
                         .divided = &kernels::GemmParams::k,
                         .ends = input_data<int32_t>(ends)};
  if (b.dim() == 3) product.divided = &kernels::GemmParams::m;
  if (a.dim() == 3) product.divided = &kernels::GemmParams::n;
  launch("_grouped_mm", {reads(a).partly(), reads(b).partly(), reads(ends), writes(out)}, product,
         on_cube(2 * product.whole.m * product.whole.n * product.whole.k));
  return out;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("_grouped_mm", grouped_mm); }

}  // namespace
}  // namespace npu::aten

#endif
