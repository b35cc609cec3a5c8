#pragma once

// Note [Elementwise programs]
// An elementwise kernel is a list of steps that runs tile by tile. Operands of any dtype and strides are brought into
// float32 (or int64) tiles that stay in the L1 cache, each step maps tiles to a tile, and results are converted back.
// So a function is written once, and a chain of them makes one pass over memory. A single step over rows of compute
// dtypes needs no tiles: it converts in registers.

#include <span>
#include <string_view>
#include <vector>

#include "kernels/loop.h"

namespace npu::kernels {

constexpr int kMaxArity = 6;
constexpr int kMaxProgramValues = 64;  // operands and steps together

// Element i is data[i & mask]. A mask of zero repeats one vector.
template <class T>
struct TileArgument {
  const T* data;
  int64_t mask;
};

template <class T>
using TileFunction = void (*)(T* result, const TileArgument<T>* arguments, int64_t count);

// Rows of a compute dtype where they lie.
struct RowOperand {
  void* data;
  DType dtype;
  bool repeats;  // one element for each row
  int64_t row_stride;
};

// The arguments, and then the result. A row holds at least one vector.
using RowFunction = void (*)(const RowOperand* operands, Patch patch);

struct ElementwiseFunction {
  std::string_view name;
  int arity;
  TileFunction<float> real;       // booleans are 0 and 1
  TileFunction<int64_t> integer;  // either may be null
  RowFunction rows = nullptr;     // the same as `real`
};

// Null if there is none. They are listed in elementwise_functions.cpp.
NPU_KERNEL_API const ElementwiseFunction* find_elementwise(std::string_view name);

// Values are numbered: first the loop's operands, then the steps' results.
struct Step {
  const ElementwiseFunction* function;
  std::array<uint8_t, kMaxArity> arguments;
  int8_t output = -1;               // the operand that receives the result, if any
  DType rounding = DType::Float32;  // a half type rounds the result for later steps, as storing it would
};

struct Operand {
  void* data = nullptr;  // null for a constant
  DType dtype = DType::Float32;
  float real = 0;
  int64_t integer = 0;
  LoopStrides strides{};
};

struct ElementwiseLoop {
  LoopShape shape;
  std::vector<Operand> operands;
  int inputs;  // the first operands; the rest are outputs
  bool integer = false;
};

// Runs the steps over each loop. The loops must be independent of each other. An output may be the very same
// elements as an input that no later step reads.
NPU_KERNEL_API void elementwise(std::span<const Step> steps, std::span<const ElementwiseLoop> loops);

inline int64_t elements_in(const ElementwiseLoop& loop) { return loop.shape.elements(); }

// One of them. A chain fetches its operands ahead unless they are in the cache, as up to so many elements are.
void run_elementwise_loop(std::span<const Step> steps, const ElementwiseLoop& loop, bool is_cached);
constexpr int64_t kLargestCachedLoop = int64_t{1} << 20;

struct ListPass {
  Step step;
  std::vector<ElementwiseLoop> loops;
};

// The passes in order, as one program for each item, so their operands and steps are at most kMaxProgramValues. An
// item's loop is equally long in each, contiguous, and real, with a result of a compute dtype. Any two operands are
// apart, or the same array of the same item.
NPU_KERNEL_API void elementwise_in_turn(std::span<const ListPass> passes);

}  // namespace npu::kernels
