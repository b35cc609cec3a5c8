// Restates a product for AMX. See Note [Products on AMX].

#include "kernels/amx/amx.h"
#include "kernels/gemm/strategies.h"
#include "kernels/packed_weight.h"

namespace npu::kernels {

#if defined(__AVX512F__)

bool multiply_on_tiles(GemmParams params, PackedWeight* packed, int64_t threads) {
  const DType dtype = params.a.dtype;
  const bool may_repeat = params.beta == 0 || params.addend.data != params.out.data;
  if (params.alpha == 0 || params.b.dtype != dtype || (dtype != DType::BFloat16 && !may_repeat)) return false;
  fold_batch(params);
  if (!amx::suits(params.m, params.n, params.k, dtype)) return false;
  const bool turns = params.out.column_stride != 1 && params.out.row_stride == 1;
  PackedWeight::Floats kept;
  // The pieces of a wider type would take more room than the weight, and as long to fetch as splitting it does.
  if (packed != nullptr && dtype == DType::BFloat16 && (params.batch == 1 || params.b.batch_stride == 0)) {
    const auto pack = [&](float* target) {
      amx::pack_operand(params.b.transposed(), params.n, params.k, turns ? amx::Side::Left : amx::Side::Right, target);
    };
    kept = packed->get({turns ? -1 : -2, params.k, params.b.row_stride, params.b.column_stride},
                       amx::packed_floats(params.n, params.k, dtype), pack);
  }
  if (turns) params = transposed(params);
  // The tiles make a half type too quickly to hide an epilogue, which is then faster on long rows.
  const bool is_fused =
      params.epilogue == nullptr || (params.out.dtype == DType::Float32 && has_rows_of(*params.epilogue, params));
  const Epilogue* later = is_fused ? nullptr : std::exchange(params.epilogue, nullptr);
  if (!amx::multiply(params, threads, {turns ? kept.get() : nullptr, turns ? nullptr : kept.get()})) return false;
  if (later != nullptr) later->apply_to_all(params.batch * params.m * params.n);
  return true;
}

#else

bool multiply_on_tiles(GemmParams /*params*/, PackedWeight* /*packed*/, int64_t /*threads*/) { return false; }

#endif

}  // namespace npu::kernels
