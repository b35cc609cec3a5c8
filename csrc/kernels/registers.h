#pragma once

// Values that the compiler must take as they come. Otherwise GCC loads a vector again for each of its uses, and turns a
// pointer that steps through an unrolled loop into more offsets than there are registers.

#include "kernels/simd.h"

namespace npu::kernels {

NPU_INLINE Vec opaque(Vec x) {
#if defined(__SSE2__)
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#endif
  return x;
}

// sum + a * b, in the register of `sum`. In an unrolled loop GCC would move sums about, and then spill them.
NPU_INLINE Vec add_product(Vec sum, Vec a, Vec b) {
#if defined(__FMA__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return (a * b) + sum;
#endif
}

template <class T>
NPU_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

}  // namespace npu::kernels
