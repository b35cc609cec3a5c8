include(third_party/googletest.cmake)

file(GLOB kernel_tests CONFIGURE_DEPENDS test/cpp/kernels/*.cpp)
add_executable(kernel_tests ${kernel_tests})
target_compile_options(kernel_tests PRIVATE -O1)
target_precompile_headers(kernel_tests PRIVATE <gtest/gtest.h> <cmath> <random>)
target_compile_definitions(kernel_tests PRIVATE NPU_OPENBLAS_LIBRARY="${OPENBLAS_LIBRARY}")
list(GET NPU_INSTRUCTION_SETS 0 linked)
target_link_libraries(kernel_tests PRIVATE npu_options kernels_${linked} onetbb GTest::gtest)
target_link_options(kernel_tests PRIVATE -Wl,--enable-new-dtags)  # so that LD_LIBRARY_PATH comes first
foreach(isa IN LISTS NPU_INSTRUCTION_SETS)
  add_dependencies(kernel_tests kernels_${isa})
  add_test(NAME kernels_${isa} COMMAND ${CMAKE_COMMAND} -E env NPU_INSTRUCTION_SET=${isa}
    LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/lib/${isa}:${ONETBB_DIRECTORY}
    ${CMAKE_CROSSCOMPILING_EMULATOR} $<TARGET_FILE:kernel_tests>)
  # A CPU without the instruction set cannot even load its library.
  file(READ /proc/cpuinfo cpuinfo)
  if(NOT isa STREQUAL "default" AND NOT cpuinfo MATCHES " ${isa}(bw)? ")
    set_tests_properties(kernels_${isa} PROPERTIES DISABLED TRUE)
  endif()
  if(isa STREQUAL "avx512" AND cpuinfo MATCHES " amx_bf16 ")
    add_test(NAME kernels_without_amx COMMAND ${CMAKE_COMMAND} -E env NPU_INSTRUCTION_SET=${isa} NPU_WITHOUT_AMX=1
      LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/lib/${isa}:${ONETBB_DIRECTORY} $<TARGET_FILE:kernel_tests>)
  endif()
endforeach()

file(GLOB driver_tests CONFIGURE_DEPENDS test/cpp/driver/*.cpp test/cpp/checks/*.cpp)
add_executable(driver_tests ${driver_tests})
target_compile_options(driver_tests PRIVATE -O1)
target_link_libraries(driver_tests PRIVATE npu_driver GTest::gtest_main)
add_test(NAME driver COMMAND driver_tests)

if(CMAKE_CROSSCOMPILING_EMULATOR)
  # The Cortex-A72 has only Armv8.0's instructions, so a later one that is used without asking fails the tests.
  set_tests_properties(kernels_default driver PROPERTIES ENVIRONMENT QEMU_CPU=cortex-a72)
  add_test(NAME kernels_sdot COMMAND kernel_tests --gtest_filter=ScaledGemm.*)
  set_tests_properties(kernels_sdot PROPERTIES ENVIRONMENT "QEMU_CPU=neoverse-n1;LD_LIBRARY_PATH=${ONETBB_DIRECTORY}")
endif()
