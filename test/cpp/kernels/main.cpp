#include <gtest/gtest.h>

#include <cstdlib>

#include "kernels/amx/choice.h"
#include "kernels/types.h"

TEST(Library, IsTheRequestedInstructionSet) {
  const char* requested = std::getenv("NPU_INSTRUCTION_SET");
  EXPECT_STREQ(npu::kernels::instruction_set(), requested != nullptr ? requested : "default");
}

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  npu::kernels::amx::allow(std::getenv("NPU_WITHOUT_AMX") == nullptr);
  return RUN_ALL_TESTS();
}
