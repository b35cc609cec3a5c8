// Several passes over the same lists, as one.

#include "kernels/adam_passes.h"
#include "kernels/elementwise.h"
#include "kernels/parallel.h"

namespace npu::kernels {
namespace {

// The passes over one item as one program, which reads each array at most once and writes only its last value.
struct JoinedProgram {
  ElementwiseLoop loop;
  std::vector<Step> steps;

  JoinedProgram(std::span<const ListPass> passes, size_t item) : loop{passes.front().loops[item].shape, {}, 0} {
    const auto written = [&](size_t pass) -> const Operand& {
      return passes[pass].loops[item].operands[passes[pass].step.output];
    };
    // The last pass before `end` that writes the array, or else `end`.
    const auto writer_of = [&](const Operand& operand, size_t end) {
      for (size_t pass = end; pass-- > 0;) {
        if (written(pass).data == operand.data) return pass;
      }
      return end;
    };
    // Until the operands are counted, the results of steps are numbered from kMaxProgramValues.
    for (size_t pass = 0; pass < passes.size(); ++pass) {
      Step& step = steps.emplace_back(passes[pass].step);
      for (uint8_t& argument : std::span(step.arguments).first(step.function->arity)) {
        const Operand& operand = passes[pass].loops[item].operands[argument];
        const size_t writer = writer_of(operand, pass);
        argument = writer < pass ? kMaxProgramValues + writer : input_for(operand);
      }
    }
    loop.inputs = static_cast<int>(loop.operands.size());
    for (size_t pass = 0; pass < passes.size(); ++pass) {
      const bool is_last = writer_of(written(pass), passes.size()) == pass;
      steps[pass].rounding = written(pass).dtype;
      steps[pass].output = static_cast<int8_t>(is_last ? std::ssize(loop.operands) : -1);
      if (is_last) loop.operands.push_back(written(pass));
    }
    for (Step& step : steps) {
      for (uint8_t& argument : step.arguments) {
        if (argument >= kMaxProgramValues) argument -= kMaxProgramValues - loop.operands.size();
      }
    }
  }

  size_t input_for(const Operand& operand) {
    const auto found = std::ranges::find(loop.operands, operand.data, &Operand::data);
    if (operand.data != nullptr && found != loop.operands.end()) return found - loop.operands.begin();
    loop.operands.push_back(operand);
    return loop.operands.size() - 1;
  }
};

}  // namespace

void elementwise_in_turn(std::span<const ListPass> passes) {
  passes = passes.subspan(run_adam_passes(passes));
  if (passes.empty()) return;
  const std::vector<ElementwiseLoop>& items = passes.front().loops;
  int64_t total = 0;
  for (const ElementwiseLoop& item : items) total += elements_in(item);
  parallel_over_items(items, elements_in, [&](const ElementwiseLoop& item) {
    if (elements_in(item) == 0) return;
    const JoinedProgram program(passes, &item - items.data());
    run_elementwise_loop(program.steps, program.loop, total <= kLargestCachedLoop);
  });
}

}  // namespace npu::kernels
