// Storing and accumulating at positions that a tensor gives.

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_index_put_impl_ops.h>
#include <ATen/ops/embedding_dense_backward_ops.h>
#include <ATen/ops/index_add_ops.h>
#include <ATen/ops/index_copy_ops.h>
#include <ATen/ops/scatter_add_ops.h>
#include <ATen/ops/scatter_ops.h>
#include <ATen/ops/scatter_reduce_ops.h>
#include <torch/library.h>

#include "aten/core/operands.h"
#include "aten/library/library.h"
#include "aten/ops/index_loop.h"

namespace npu::aten {
namespace {

Tensor embedding_backward(const Tensor& given_grad, const Tensor& given_indices, int64_t rows, int64_t padding,
                          bool by_frequency) {
  if (!is_compute_type(given_grad.scalar_type()) || !is_index(given_indices) || given_grad.dim() == 0 ||
      given_grad.numel() != given_indices.numel() * given_grad.size(-1)) {
    return library<at::_ops::embedding_dense_backward>(given_grad, given_indices, rows, padding, by_frequency);
  }
  const Tensor grad = given_grad.contiguous();
  const Tensor indices = given_indices.contiguous();
  Tensor result = empty({rows, grad.size(-1)}, grad.scalar_type(), grad.device());
  const kernels::AddRowsParams params{.dtype = dtype_of(grad),
                                      .target = output_data(result),
                                      .source = input_data(grad),
                                      .index = index_array(indices, rows, 0),
                                      .outer = 1,
                                      .count = indices.numel(),
                                      .width = grad.size(-1),
                                      .from_zero = true,
                                      .averages = by_frequency,
                                      .skipped = padding};
  launch("embedding_dense_backward", {reads(grad), reads(indices), writes(result)},
         [params] { kernels::add_rows(params); });
  return result;
}

bool can_accumulate(const Tensor& target, const Tensor& index, const Tensor& source) {
  return is_compute_type(target.scalar_type()) && source.scalar_type() == target.scalar_type() && target.numel() > 0 &&
         index.numel() > 0 && target.dim() > 0 && !target.is_alias_of(source) && !target.is_alias_of(index);
}

Tensor contiguous_copy(const Tensor& tensor, c10::ScalarType dtype) {
  return tensor.to(dtype, /*non_blocking=*/false, /*copy=*/true, c10::MemoryFormat::Contiguous);
}

Tensor& index_add_in_place(Tensor& self, int64_t given_dim, const Tensor& given_index, const Tensor& given_source,
                           const c10::Scalar& alpha) {
  const std::optional<int64_t> dim = wrap_dim(given_dim, self);
  c10::DimVector source_sizes(self.sizes());
  if (dim && self.dim() > 0) source_sizes[*dim] = given_index.numel();
  if (!dim || !can_accumulate(self, given_index, given_source) || !self.is_contiguous() || !is_index(given_index) ||
      given_index.dim() > 1 || given_source.sizes() != c10::IntArrayRef(source_sizes) || alpha.isComplex()) {
    library<at::_ops::index_add_>(self, given_dim, given_index, given_source, alpha);
    return self;
  }
  const Tensor index = given_index.contiguous();
  const Tensor source = given_source.contiguous();
  const SizesAround sizes(source, *dim);
  const kernels::AddRowsParams params{
      dtype_of(self), output_data(self), input_data(source), index_array(index, self.size(*dim), *dim),
      sizes.outer,    sizes.length,      sizes.inner,        alpha.toFloat()};
  launch("index_add_", {updates(self).partly(), reads(index), reads(source)}, [params] { kernels::add_rows(params); });
  return self;
}

Tensor index_add(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source, const c10::Scalar& alpha) {
  Tensor result = contiguous_copy(self, self.scalar_type());
  return index_add_in_place(result, dim, index, source, alpha);
}

using OptionalReduction = std::optional<kernels::ScatterReduction>;

OptionalReduction sum_if(bool adds) { return adds ? OptionalReduction(std::in_place) : std::nullopt; }

// Stores or reduces `source`, which has at least the loop's sizes. False if the library path must serve.
bool try_scatter(const char* name, const Tensor& target, LoopBuilder& builder, const Tensor& source,
                 OptionalReduction reduction) {
  const bool reduces = reduction.has_value();
  const auto is_apart = [&](const Tensor* other) { return !target.is_alias_of(*other) && other->numel() > 0; };
  if (source.device() != target.device() || source.dtype() != target.dtype() || !kernel_type(target.scalar_type()) ||
      (reduces && !is_compute_type(target.scalar_type())) || target.numel() == 0 ||
      !target.is_non_overlapping_and_dense() || target.is_neg() || source.is_neg() || !is_apart(&source) ||
      !std::ranges::all_of(builder.indices(), is_apart)) {
    return false;
  }
  const kernels::IndexedLoop* loop = builder.finish(source);
  if (loop == nullptr) return false;
  const Use read = source.sizes() == builder.sizes() ? reads(source) : reads(source).partly();
  const Use write = (reduces && reduction->includes_target ? updates(target) : writes(target)).partly();
  c10::SmallVector<Use, 2 + kernels::IndexedLoop::kMaxIndices> uses{reduces ? write : write.moved(),
                                                                    reduces ? read : read.moved()};
  for (const Tensor* index : builder.indices()) uses.push_back(reads(*index));
  launch(name, uses,
         [loop = *loop, reduction, dtype = dtype_of(target), to = output_data(target), size = target.numel(),
          from = input_data(source)] {
           reduction ? kernels::reduce_into_elements(loop, *reduction, dtype, to, size, from)
                     : kernels::scatter_elements(loop, kernels::size_of(dtype), to, size, from);
         });
  return true;
}

bool try_scatter_along(const char* name, const Tensor& self, int64_t given_dim, const Tensor& index,
                       const Tensor& source, OptionalReduction reduction) {
  const std::optional<int64_t> dim = wrap_dim(given_dim, self);
  if (!dim || !fits_inside(index, self, *dim) || !fits_inside(index, source, -1)) return false;
  LoopBuilder builder(self);
  builder.add_elementwise_index(index, *dim);
  return try_scatter(name, self, builder, source, reduction);
}

template <class Op, bool kAdds>
Tensor& scatter_in_place(Tensor& self, int64_t dim, const Tensor& index, const Tensor& source) {
  if (!try_scatter_along(name_of<Op>(), self, dim, index, source, sum_if(kAdds))) library<Op>(self, dim, index, source);
  return self;
}

OptionalReduction reduction_named(std::string_view name, bool includes_target) {
  using enum kernels::ScatterReduction::Kind;
  for (const auto& [known, kind] :
       {std::pair("sum", Sum), {"mean", Mean}, {"prod", Product}, {"amax", Maximum}, {"amin", Minimum}}) {
    if (name == known) return kernels::ScatterReduction{kind, includes_target};
  }
  return std::nullopt;
}

Tensor& scatter_reduce_in_place(Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                                std::string_view name, bool includes_self) {
  const OptionalReduction reduction = reduction_named(name, includes_self);
  // The native kernel would widen the whole of a half target, which only what rounds needs.
  const bool is_sparse =
      self.element_size() == 2 && self.numel() > 64 * (index.numel() + 1024) && (name == "amax" || name == "amin");
  if (!reduction || is_sparse || !try_scatter_along("scatter_reduce_", self, dim, index, source, reduction)) {
    library<at::_ops::scatter_reduce__two>(self, dim, index, source, name, includes_self);
  }
  return self;
}

Tensor scatter_reduce(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source, std::string_view name,
                      bool includes_self) {
  Tensor result = contiguous_copy(self, self.scalar_type());
  return scatter_reduce_in_place(result, dim, index, source, name, includes_self);
}

Tensor scatter_value(const Tensor& self, int64_t dim, const Tensor& index, const c10::Scalar& value) {
  const c10::ScalarType type = self.scalar_type();
  if (!is_compute_type(type) || value.isComplex() || !(std::abs(value.toDouble()) <= largest_value(type)) ||
      !on_npu(self)) {
    return library<at::_ops::scatter_value>(self, dim, index, value);
  }
  Tensor result = contiguous_copy(self, type);
  const Tensor source = empty({}, type, self.device()).fill_(value).expand(index.sizes());
  return scatter_in_place<at::_ops::scatter__src, false>(result, dim, index, source);
}

Tensor scatter_add(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source) {
  Tensor result = contiguous_copy(self, self.scalar_type());
  return scatter_in_place<at::_ops::scatter_add_, true>(result, dim, index, source);
}

// As on the CPU, these two raise IndexError, if they run on their caller.
bool try_put(const char* name, const Tensor& target, LoopBuilder& builder, const Tensor& source, bool adds) {
  try {
    return try_scatter(name, target, builder, source, sum_if(adds));
  } catch (const driver::IndexFailure& error) {
    TORCH_CHECK_INDEX(false, error.what());
  }
}

Tensor& index_copy_in_place(Tensor& self, int64_t given_dim, const Tensor& index, const Tensor& source) {
  const std::optional<int64_t> dim = wrap_dim(given_dim, self);
  if (dim && self.dim() > 0 && index.dim() == 1 && index.scalar_type() == c10::kLong) {
    LoopBuilder builder(self);
    builder.add_index_along(*dim, index, index.sizes());
    if (source.sizes() == builder.sizes() && try_put("index_copy_", self, builder, source, false)) return self;
  }
  library<at::_ops::index_copy_>(self, given_dim, index, source);
  return self;
}

Tensor index_copy(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source) {
  if (!on_npu(self) || !self.is_contiguous()) return library<at::_ops::index_copy>(self, dim, index, source);
  Tensor result = contiguous_copy(self, self.scalar_type());
  return index_copy_in_place(result, dim, index, source);
}

Tensor& index_put_in_place(Tensor& self, const c10::List<OptionalTensor>& indices, const Tensor& values, bool adds,
                           bool unsafe) {
  LoopBuilder builder(self);
  if (!builder.add_subscripts(indices) || !at::is_expandable_to(values.sizes(), builder.sizes()) ||
      !try_put("_index_put_impl_", self, builder, values.expand(builder.sizes()), adds)) {
    library<at::_ops::_index_put_impl_>(self, indices, values, adds, unsafe);
  }
  return self;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("embedding_dense_backward", embedding_backward);
  m.impl("index_add", index_add);
  m.impl("index_add_", index_add_in_place);
  m.impl("index_copy", index_copy);
  m.impl("index_copy_", index_copy_in_place);
  m.impl("_index_put_impl_", index_put_in_place);
  m.impl("scatter_.src", scatter_in_place<at::_ops::scatter__src, false>);
  m.impl("scatter.value", scatter_value);
  m.impl("scatter_add", scatter_add);
  m.impl("scatter_add_", scatter_in_place<at::_ops::scatter_add_, true>);
  m.impl("scatter_reduce.two", scatter_reduce);
  m.impl("scatter_reduce_.two", scatter_reduce_in_place);
}

}  // namespace
}  // namespace npu::aten
