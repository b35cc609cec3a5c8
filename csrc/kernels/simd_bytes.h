#pragma once

// Between lanes and arrays of bool or of integers. Only files in csrc/kernels may include this.

#include "kernels/simd.h"

namespace npu::kernels {

using ByteVec = uint8_t __attribute__((vector_size(kLanes)));

// Set where the byte is not zero, in the first `count` lanes.
NPU_INLINE IntVec load_flags(const uint8_t* source, int64_t count) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm_maskz_loadu_epi8(static_cast<__mmask16>((1U << count) - 1), source);
  return (IntVec)_mm512_maskz_cvtepu8_epi32(0xffff, bytes) != 0;
#else
  ByteVec bytes{};
  std::memcpy(&bytes, source, count);
#if defined(__AVX2__)
  return (IntVec)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes)) != 0;
#elif defined(__aarch64__)
  return (IntVec)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8((uint32_t)bytes)))) != 0;
#else
  return __builtin_convertvector(bytes, IntVec) != 0;
#endif
#endif
}

// Writes the lowest byte of each of the first `count` lanes.
NPU_INLINE void store_low_bytes(void* target, BitsVec x, int64_t count) {
#if defined(__AVX512F__)
  _mm512_mask_cvtepi32_storeu_epi8(target, static_cast<__mmask16>((1U << count) - 1), (__m512i)x);
#else
#if defined(__aarch64__)
  const uint8x8_t bytes = vqtbl1_u8((uint8x16_t)x, vcreate_u8(0x0c080400));
#else
  const ByteVec bytes = __builtin_convertvector(truncate(x & 0xffU), ByteVec);
#endif
  std::memcpy(target, &bytes, count);
#endif
}

// Writes 1 or 0 for each of the first `count` lanes.
NPU_INLINE void store_flags(uint8_t* target, IntVec mask, int64_t count) {
  store_low_bytes(target, (BitsVec)mask & 1U, count);
}

NPU_INLINE void store_longs(int64_t* target, IntVec x, int64_t count) {
  using LongVec = int64_t __attribute__((vector_size(kLanes * 8)));
  const LongVec wide = __builtin_convertvector(x, LongVec);
  std::memcpy(target, &wide, count * sizeof(int64_t));
}

}  // namespace npu::kernels
