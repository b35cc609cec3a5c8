#include "kernels/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <new>
#include <vector>

namespace npu::kernels {
namespace {

constexpr size_t kSmallestBlock = size_t{4} << 10;
constexpr size_t kHugePage = size_t{2} << 20;
// On small pages, a block that fills much of the L2 cache would crowd some of its sets.
constexpr size_t kLargestSmallBlock = size_t{512} << 10;
constexpr size_t kIdleLimit = size_t{96} << 20;

// Exact sizes from malloc let AddressSanitizer see a kernel overrun its scratch.
#if defined(__SANITIZE_ADDRESS__)
constexpr bool kRecycle = false;
#else
constexpr bool kRecycle = true;
#endif

struct IdleBlock {
  ScratchBlock block;
  const void* thread;  // the last user, in whose cache it may still be
};

struct Pool {
  std::mutex mutex;
  std::vector<IdleBlock> idle;  // oldest first
  size_t idle_bytes = 0;

  void shrink_to(size_t limit) {
    while (idle_bytes > limit) {
      munmap(idle.front().block.data, idle.front().block.bytes);
      idle_bytes -= idle.front().block.bytes;
      idle.erase(idle.begin());
    }
  }
};

Pool& pool() {
  static auto* instance = new Pool;
  return *instance;
}

const void* this_thread() {
  thread_local char marker = 0;
  return &marker;
}

}  // namespace

ScratchBlock acquire_scratch(size_t bytes) {
  if (!kRecycle) return {::operator new(bytes, std::align_val_t{64}), bytes};
  bytes = bytes > kLargestSmallBlock ? (bytes + kHugePage - 1) & ~(kHugePage - 1)
                                     : std::bit_ceil(std::max(bytes, kSmallestBlock));
  {
    Pool& blocks = pool();
    const std::scoped_lock lock(blocks.mutex);
    const void* thread = this_thread();
    auto best = blocks.idle.rend();
    for (auto it = blocks.idle.rbegin(); it != blocks.idle.rend(); ++it) {
      // A large block serves any smaller large request, or each size would keep its own.
      if (bytes < kHugePage ? it->block.bytes != bytes : it->block.bytes < bytes) continue;
      if (best == blocks.idle.rend() || it->block.bytes < best->block.bytes) best = it;
      if (it->block.bytes == bytes && it->thread == thread) {
        best = it;
        break;
      }
    }
    if (best != blocks.idle.rend()) {
      const ScratchBlock block = best->block;
      blocks.idle.erase(std::next(best).base());
      blocks.idle_bytes -= block.bytes;
      return block;
    }
  }
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  if (bytes >= kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
  return {data, bytes};
}

void release_scratch(ScratchBlock block) {
  if (!kRecycle) return ::operator delete(block.data, std::align_val_t{64});
  Pool& blocks = pool();
  const std::scoped_lock lock(blocks.mutex);
  blocks.idle.push_back({block, this_thread()});
  blocks.idle_bytes += block.bytes;
  blocks.shrink_to(kIdleLimit);
}

void trim_scratch() {
  Pool& blocks = pool();
  const std::scoped_lock lock(blocks.mutex);
  blocks.shrink_to(0);
}

}  // namespace npu::kernels
