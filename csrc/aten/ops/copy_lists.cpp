// Operators that are many copies in one launch.

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/roll_ops.h>
#include <torch/library.h>

#include "aten/core/copy.h"
#include "aten/core/launch.h"
#include "aten/core/list_items.h"
#include "aten/core/operands.h"
#include "aten/library/library.h"

namespace npu::aten {
namespace {

using Copies = std::vector<kernels::CopyParams>;
using Parts = c10::SmallVector<const Tensor*, 8>;

void launch_copies(const char* name, c10::ArrayRef<Use> uses, Copies copies) {
  launch(name, uses, [copies = std::move(copies)] { kernels::copy(copies); });
}

// A view that slides over the tensor: making one for each place through the dispatcher would cost more than a small
// copy.
class Window {
 public:
  explicit Window(const Tensor& whole)
      : whole_(whole),
        view_(at::detail::make_tensor<c10::TensorImpl>(c10::Storage(whole.storage()), whole.key_set(), whole.dtype())) {
  }

  const Tensor& at(int64_t offset, c10::IntArrayRef sizes) const {
    view_.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, whole_.strides(), whole_.storage_offset() + offset);
    return view_;
  }

 private:
  const Tensor& whole_;
  Tensor view_;
};

struct Concatenation {
  Parts parts;
  int64_t dim = 0;
  c10::DimVector sizes;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  c10::MemoryFormat format = c10::MemoryFormat::Contiguous;
};

// Empty for what the library path should refuse or compute.
std::optional<Concatenation> study(const at::MaterializedITensorListRef& tensors, int64_t dim) {
  Concatenation whole;
  for (const Tensor& tensor : tensors) {
    const Tensor& first = tensors.front();
    if (tensor.device() != first.device() || !kernel_type(tensor.scalar_type())) return std::nullopt;
    const bool is_first = &tensor == &first;
    whole.dtype = is_first ? tensor.scalar_type() : c10::promoteTypes(whole.dtype, tensor.scalar_type());
    const c10::MemoryFormat format = tensor.suggest_memory_format();
    whole.format = is_first || format == whole.format ? format : c10::MemoryFormat::Contiguous;
    if (tensor.dim() != 1 || tensor.numel() != 0) whole.parts.push_back(&tensor);  // shape (0,) fits any other
  }
  if (whole.parts.empty()) return std::nullopt;
  whole.sizes = c10::DimVector(whole.parts.front()->sizes());
  const auto rank = static_cast<int64_t>(whole.sizes.size());
  if (dim < -rank || dim >= rank || rank > kernels::kMaxLoopDims) return std::nullopt;
  whole.dim = dim < 0 ? dim + rank : dim;
  int64_t length = 0;
  for (const Tensor* part : whole.parts) {
    if (part->dim() != rank) return std::nullopt;
    whole.sizes[whole.dim] = part->size(whole.dim);
    if (part->sizes() != c10::IntArrayRef(whole.sizes)) return std::nullopt;
    length += part->size(whole.dim);
  }
  whole.sizes[whole.dim] = length;
  return whole;
}

void concatenate(const Concatenation& whole, const Tensor& result) {
  const Window window(result);
  c10::SmallVector<Use, 8> uses{writes(result).moved()};
  Copies copies;
  copies.reserve(whole.parts.size());
  int64_t offset = 0;
  for (const Tensor* part : whole.parts) {
    if (part->numel() == 0) continue;
    copies.push_back(plan_copy(window.at(offset, part->sizes()), *part).value());
    uses.push_back(reads(*part).moved());
    offset += part->size(whole.dim) * result.stride(whole.dim);
  }
  if (!copies.empty()) launch_copies("cat", uses, std::move(copies));
}

Tensor cat(const at::ITensorListRef& list, int64_t dim) {
  const at::MaterializedITensorListRef tensors = list.materialize();
  const std::optional<Concatenation> whole = study(tensors, dim);
  if (!whole) return library<at::_ops::cat>(list, dim);
  Tensor result = empty(whole->sizes, whole->dtype, whole->parts.front()->device(), whole->format);
  concatenate(*whole, result);
  return result;
}

Tensor& cat_out(const at::ITensorListRef& list, int64_t dim, Tensor& out) {
  const at::MaterializedITensorListRef tensors = list.materialize();
  const std::optional<Concatenation> whole = study(tensors, dim);
  if (whole && out.device() == whole->parts.front()->device() && out.scalar_type() == whole->dtype &&
      out.sizes() == c10::IntArrayRef(whole->sizes) && at::has_internal_overlap(out) != at::MemOverlap::Yes &&
      std::ranges::none_of(whole->parts, [&](const Tensor* part) { return part->is_alias_of(out); })) {
    concatenate(*whole, out);
  } else {
    library<at::_ops::cat_out>(list, dim, out);
  }
  return out;
}

// Each rolled dimension cuts the tensor in two.
Tensor roll(const Tensor& self, c10::IntArrayRef shifts, c10::IntArrayRef dims) {
  const auto is_valid = [&](int64_t dim) { return wrap_dim(dim, self).has_value(); };
  if (self.numel() == 0 || self.dim() == 0 || self.dim() > kernels::kMaxLoopDims || dims.empty() ||
      shifts.size() != dims.size() || !std::ranges::all_of(dims, is_valid) || self.is_neg() || self.is_conj() ||
      self.suggest_memory_format() != c10::MemoryFormat::Contiguous) {
    return library<at::_ops::roll>(self, shifts, dims);
  }
  c10::DimVector steps(self.dim(), 0);
  for (size_t index = 0; index < dims.size(); ++index) {
    const int64_t dim = wrap_dim(dims[index], self).value_or(0);
    steps[dim] = (steps[dim] + (shifts[index] % self.size(dim)) + self.size(dim)) % self.size(dim);
  }
  Tensor result = empty(self.sizes(), self.scalar_type(), self.device());
  const Window source(self);
  const Window target(result);
  Copies copies;
  for (int wrapped = 0; wrapped < (1 << self.dim()); ++wrapped) {
    c10::DimVector sizes;
    int64_t from = 0;
    int64_t to = 0;
    for (int64_t dim = 0; dim < self.dim(); ++dim) {
      const bool wraps = ((wrapped >> dim) & 1) != 0;
      const int64_t kept = self.size(dim) - steps[dim];
      sizes.push_back(wraps ? steps[dim] : kept);
      from += wraps ? kept * self.stride(dim) : 0;
      to += wraps ? 0 : steps[dim] * result.stride(dim);
    }
    if (std::ranges::count(sizes, 0) == 0)
      copies.push_back(plan_copy(target.at(to, sizes), source.at(from, sizes)).value());
  }
  launch_copies("roll", {reads(self).moved(), writes(result).moved()}, std::move(copies));
  return result;
}

void foreach_copy(at::TensorList targets, at::TensorList sources, bool non_blocking) {
  TORCH_CHECK(!targets.empty(), "Tensor list must have at least one tensor.");
  TORCH_CHECK(targets.size() == sources.size(), "Tensor lists must have the same number of tensors, got ",
              targets.size(), " and ", sources.size());
  std::vector<Use> uses;
  Copies copies;
  ItemFootprints footprints;
  for (size_t index = 0; index < targets.size(); ++index) {
    const Tensor& target = targets[index];
    const Tensor& source = sources[index];
    if (target.device() != targets[0].device() || source.device() != target.device() || !can_copy(target, source))
      break;
    if (const auto params = plan_copy(target, source)) copies.push_back(*params);
    uses.insert(uses.end(), {reads(source).moved(), writes(target).moved()});
    footprints.add(target, index, /*written=*/true);
    footprints.add(source, index, /*written=*/false);
  }
  if (copies.size() == targets.size() && footprints.are_independent()) {
    std::ranges::for_each(targets, mark_changed);
    return launch_copies("_foreach_copy_", uses, std::move(copies));
  }
  for (size_t index = 0; index < targets.size(); ++index) targets[index].copy_(sources[index], non_blocking);
}

void foreach_zero(at::TensorList targets) {
  TORCH_CHECK(!targets.empty(), "Tensor list must have at least one tensor.");
  std::vector<Use> uses;
  Copies copies;
  for (const Tensor& target : targets) {
    if (target.device() != targets[0].device()) break;
    if (const auto params = plan_fill(target, kZeroElement.data())) copies.push_back(*params);
    uses.push_back(writes(target));
  }
  if (copies.size() == targets.size()) {
    std::ranges::for_each(targets, mark_changed);
    return launch_copies("_foreach_zero_", uses, std::move(copies));
  }
  for (const Tensor& target : targets) target.zero_();
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("cat", cat);
  m.impl("cat.out", cat_out);
  m.impl("roll", roll);
  m.impl("_foreach_copy_", foreach_copy);
  m.impl("_foreach_zero_", foreach_zero);
}

}  // namespace
}  // namespace npu::aten
