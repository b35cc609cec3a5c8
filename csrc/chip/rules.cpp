#include "chip/rules.h"

#include "chip/words.h"

namespace npu::chip {
namespace {

using enum Effect;
using enum When;

constexpr Families kEarly = only(Family::k910A) | only(Family::k310P);
constexpr Families kA2AndA3 = only(Family::kA2) | only(Family::kA3);
constexpr Families k950 = only(Family::k950);
constexpr Families kBefore950 = kEarly | kA2AndA3;
constexpr Families kAll = kBefore950 | k950;

constexpr std::string_view kConvolutions = "convolution _convolution convolution_backward";
constexpr std::string_view kKeptNarrowByAutocast =
    "_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d rms_norm upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d "
    "upsample_nearest2d upsample_nearest3d upsample_trilinear3d";

constexpr const char* kUseFloat32 = "Cast the operands to float32, or compute this on the CPU.";
constexpr const char* kDropTheFormat = "Leave out memory_format: the chip chooses its own layouts.";
constexpr const char* kCastTheIndices = "Call .long() on the indices before using them.";
constexpr const char* kCastByHand = "Turn autocast off around this call, and cast the operands yourself.";
constexpr const char* kUseDense = "Call .to_dense() first, or compute this on the CPU.";
constexpr const char* kSparseWords = "is not currently supported on the NPU backend";

// Of the rules with one effect, a call gets the first that it meets.
constexpr Rule kAtenRules[] = {
    {"*", Bfloat16, Refuses, kEarly, "uses bfloat16, which the chip does not have", kDtypeWords,
     "Use float16 or float32 where torch.npu.is_bf16_supported() is False.", "NpuVariables.cpp"},
    {"*", SparseWithoutKernel, Refuses, kAll, "takes no sparse COO tensor", kSparseWords, kUseDense,
     "VariableFallbackKernel.cpp"},
    {"matmul mm mv", Sparse, Refuses, kAll, "takes no sparse COO tensor", kSparseWords, kUseDense,
     "VariableFallbackKernel.cpp"},
    {"*", NestedWithoutKernel, Refuses, kAll, "takes no strided nested tensor",
     "with arguments from the 'NestedTensorPrivateUse1' backend", "Pad the tensors, or use the jagged layout.",
     "gen_backend_stubs.py"},
    {"addbmm addmm baddbmm bmm matmul mm mv scaled_dot_product_attention convolution _convolution convolution_backward",
     NotCubeDtype, Refuses, kAll, "takes no float64, complex numbers or integers", kDtypeWords, kUseFloat32,
     "cube_util.cpp"},
    {"sort", Float64, Refuses, kAll, "takes no float64", "Input data type should not be float64", kUseFloat32,
     "SortKernelNpuOpApi.cpp"},
    {"_linalg_svd", NotFloat32, Refuses, kAll, "takes only float32", "svd_npu only supported Float", kUseFloat32,
     "LinalgSvdKernelNpuOpApi.cpp"},
    {"upsample_bilinear2d", Float64, Refuses, kAll, "takes no float64", "not support torch.fp64 dtypes", kUseFloat32,
     "UpsampleBilinear2dKernelNpuOpApi.cpp"},
    {"_to_copy copy", CastsFloat8, Refuses, kBefore950, "casts nothing to or from float8", kDtypeWords,
     "Cast on the CPU, and keep the bytes on the device.", "aclnn_cast.cpp"},
    {"_to_copy clone contiguous copy", CopiesNineDimensions, Refuses, kA2AndA3 | k950, "copies at most 8 dimensions",
     "cannot be larger than 8 dimensions", "Merge neighbouring dimensions with a view first.", "aclnn_copy.cpp"},
    {"max_pool2d_with_indices", Dilated, Refuses, kA2AndA3, "takes no dilation", "dilation only support 1",
     "Pool strided slices of the input, or compute this on the CPU.", "aclnn_max_pool2d_with_indices.cpp"},
    {"scaled_dot_product_attention", MaskOfAnotherDtype, Refuses, kAll, "takes no mask of a third dtype",
     "Expected attn_mask dtype to be bool or to match query dtype", "Cast the mask to the query's dtype.",
     "ScaledDotProductAttentionKernelNpuOpApi.cpp"},
    {"_to_copy", AskedForChannelsLast, Refuses, kAll, "refuses channels_last",
     "Only contiguous_format or preserve_format is supported", kDropTheFormat, "ToKernelNpu.cpp"},
    {"contiguous", AskedForChannelsLast, Refuses, kAll, "refuses channels_last",
     "NPU contiguous operator only supported contiguous memory format", kDropTheFormat, "TensorProperties.cpp"},
    {"empty", AskedForChannelsLast, Refuses, kAll, "refuses channels_last",
     "Only c10::MemoryFormat::Contiguous is supported for creating a npu tensor", kDropTheFormat,
     "TensorFactories.cpp"},

    {"to _to_copy", CastsToFloat64, Changes, kAll, "with dtype float64 gives float32",
     "Device do not support double dtype now, dtype cast replace with float",
     "Use float32, or name the device too, as in x.to(x.device, torch.float64).", "ToKernelNpu.cpp"},
    {"clone", AskedForChannelsLast, Changes, kAll, "ignores channels_last, and gives a contiguous tensor", "",
     kDropTheFormat, "CloneKernelOpApi.cpp"},
    {"empty_like", AskedForChannelsLast, Changes, kAll, "ignores channels_last, and gives a contiguous tensor", "",
     kDropTheFormat, "TensorFactories.cpp"},
    {"max_pool1d_with_indices max_pool2d_with_indices", AskedForIndices, Changes, kA2AndA3,
     "gives an int8 mask of another shape in place of indices", "",
     "Set TORCH_NPU_USE_COMPATIBLE_IMPL=1, and call .long() on the indices.", "MaxPool2dWithIndicesKernelNpuOpApi.cpp",
     true},
    {"max_pool1d_with_indices max_pool2d_with_indices", AskedForIndices, Changes, kA2AndA3 | k950,
     "gives int32 indices", "", kCastTheIndices, "MaxPool2dWithIndicesKernelNpuOpApi.cpp"},
    {"max_pool3d_with_indices", AskedForIndices, Changes, kA2AndA3 | k950, "gives int32 indices", "", kCastTheIndices,
     "MaxPool3dWithIndicesKernelNpuOpApi.cpp"},
    {"adaptive_max_pool3d", AskedForIndices, Changes, kA2AndA3 | k950, "gives int32 indices", "", kCastTheIndices,
     "AdaptiveMaxPool3dKernelNpuOpApi.cpp"},
    {kKeptNarrowByAutocast, AutocastWouldWiden, Changes, kAll, "stays in half precision under autocast", "",
     kCastByHand, "AutoCastOps.cpp"},
    {"linalg_vecdot", AutocastWouldNarrow, Changes, kAll, "stays in float32 under autocast", "", kCastByHand,
     "AutoCastOps.cpp"},

    {"gelu", ExactGelu, Costs, kBefore950, "always uses the tanh form, which is up to 5e-4 away", "",
     "Pass approximate='tanh', or set TORCH_NPU_USE_COMPATIBLE_IMPL=1.", "GeluOutKernelNpuOpApi.cpp", true},
    {kConvolutions, Hf32Allowed, Costs, kA2AndA3 | k950, "rounds float32 operands to HF32", "",
     "Set torch.npu.conv.allow_hf32 = False where the last bits matter.", "npu_config.py"},
    {"addmm baddbmm bmm matmul mm convolution _convolution", Float32, Costs, kEarly,
     "computes float32 in float16 by default", "", "Keep the operands within float16's range and precision.",
     "EnvVariables.cpp"},
    {"scatter_reduce", NotFloat32Sum, Costs, kBefore950,
     "runs on the CPU, unless it is a float32 sum with include_self", "",
     "Use scatter_add or index_add, or keep this out of the hot loop.", "ScatterReduceKernelNpuOpApi.cpp"},
    {"scatter_reduce", Always, Costs, k950, "runs on the CPU", "",
     "Use scatter_add or index_add, or keep this out of the hot loop.", "ScatterReduceKernelNpuOpApi.cpp"},
    {"_grouped_mm", Always, Costs, kAll, "has no kernel, so the host waits for any offsets and launches each group", "",
     "Use torch_npu.npu_grouped_matmul.", "op_plugin_functions.yaml"},
    {"adaptive_max_pool3d adaptive_max_pool3d_backward", Float64, Costs, kAll, "runs on the CPU for float64", "",
     kUseFloat32, "AdaptiveMaxPool3dKernelNpuOpApi.cpp"},
    {"_masked_softmax", NotMaskedAlongLastAxis, Costs, kAll,
     "runs on the CPU, unless it has 4 dimensions, a whole mask and the last axis", "will fallback to run on the CPU",
     "Use masked_fill and softmax.", "MaskedSoftMaxKernelNpuOpApi.cpp"},
};

constexpr std::string_view kReductions =
    "allreduce allreduce_coalesced reduce reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced";
constexpr const char* kAvoidBitwise = "Use MIN or MAX for flags, or gather the values and combine them.";
constexpr const char* kProcessGroup = "ProcessGroupHCCL.cpp";

constexpr Rule kCollectiveRules[] = {
    {"_allgather_base allgather allgather_into_tensor_coalesced allreduce alltoall_base broadcast gather recv reduce "
     "reduce_scatter _reduce_scatter_base scatter send",
     Complex, Refuses, kAll, "takes no complex numbers", "Unsupported data type for HCCL process group",
     "Pass torch.view_as_real of the tensor.", "HCCLUtils.cpp"},
    {kReductions, NotReducible, Refuses, kAll,
     "reduces only signed integers, float16, bfloat16 and float32, and on the 950 float64 and uint64",
     "Unsupported data type", "Reduce in float32 or int64, or over a gloo group.", kProcessGroup},
    {"reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced", ReducesBytes, Refuses, kAll,
     "reduces no bool or uint8", "Unsupported data type", "Reduce in int32.", kProcessGroup},
    {kReductions, ReducesByAnd, Refuses, kAll, "has no bitwise reductions", "Cannot use ReduceOp.BAND with HCCL",
     kAvoidBitwise, kProcessGroup},
    {kReductions, ReducesByOr, Refuses, kAll, "has no bitwise reductions", "Cannot use ReduceOp.BOR with HCCL",
     kAvoidBitwise, kProcessGroup},
    {kReductions, ReducesByXor, Refuses, kAll, "has no bitwise reductions", "Cannot use ReduceOp.BXOR with HCCL",
     kAvoidBitwise, kProcessGroup},
    {kReductions, AveragesIntegers, Refuses, kBefore950, "cannot average integers",
     "result type Float can't be cast to the desired output type", "Sum, and then divide.", kProcessGroup},
    {kReductions, MultipliesTwoByteTypes, Refuses, kA2AndA3, "has no PRODUCT of int16 or bfloat16", "",
     "Reduce in int32 or float32.", "HcclAllReduce.md"},
    {"_allgather_base allgather allreduce alltoall alltoall_base broadcast gather recv reduce reduce_scatter "
     "_reduce_scatter_base scatter send",
     NotContiguous, Refuses, kAll, "takes only contiguous tensors", "Tensors must be contiguous",
     "Call .contiguous() first, and copy a result back if it must be in the view.", kProcessGroup},
    {"alltoall_base", NoDimensions, Refuses, kAll, "takes no 0-dim tensors",
     "Scalar tensors (0-dim tensors) are not supported in alltoall", "Reshape the tensors to one dimension.",
     kProcessGroup},
    {"gather", Always, Costs, kA2AndA3, "is an all_gather, so every rank pays for the memory",
     "Implemented with allgather instead", "Use send and recv for large tensors.", "distributed_c10d.py", true},
};

std::vector<const Rule*> rules_of(std::span<const Rule> rules, std::string_view name) {
  std::vector<const Rule*> found;
  for (const Rule& rule : rules) {
    if (rule.operators == "*" || lists(rule.operators, name)) found.push_back(&rule);
  }
  return found;
}

}  // namespace

std::vector<const Rule*> rules_of_aten_operator(std::string_view name) { return rules_of(kAtenRules, name); }

std::vector<const Rule*> rules_of_collective(std::string_view name) { return rules_of(kCollectiveRules, name); }

bool lacks_autocast_rule(std::string_view name) {
  return lists(kKeptNarrowByAutocast, name) || lists("linalg_vecdot vdot", name);
}

}  // namespace npu::chip
