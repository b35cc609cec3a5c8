#pragma once

#include <cstdint>
#include <cstring>

namespace npu::kernels {

// memmove for runs that are apart or the same. A short one costs less than the call would.
inline void move_bytes(char* target, const char* source, int64_t bytes) {
  constexpr int64_t kPiece = 16;
  if (bytes < kPiece || bytes > 16 * kPiece) {
    std::memmove(target, source, bytes);
    return;
  }
  for (int64_t at = 0; at < bytes - kPiece; at += kPiece) std::memmove(target + at, source + at, kPiece);
  std::memmove(target + bytes - kPiece, source + bytes - kPiece, kPiece);
}

}  // namespace npu::kernels
