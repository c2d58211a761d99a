// Metal's allocator: its pages, its buffer cache and its limits (mlx/backend/metal/allocator.cpp),
// and a footprint that forgets freed memory only after a while, as macOS's does.
#include <sys/mman.h>

#include <deque>
#include <mutex>

#include "mlx/backend/common/buffer_cache.h"
#include "twin.h"

namespace twin {
namespace {

constexpr size_t PAGE_BYTES = 16384;
constexpr size_t MAPPED_FROM_BYTES = 65536; // Mapped pages cost nothing until they are written.

struct Block {
  size_t bytes;
  void* data;
  bool is_counted;
  long fresh_in; // The operation that took it from the system, or -1.
};

Block* from_system(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* data = bytes < MAPPED_FROM_BYTES ? calloc(1, bytes + 1)
                                         : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (data == MAP_FAILED) {
    throw std::runtime_error("[malloc] Unable to allocate " + std::to_string(bytes) + " bytes.");
  }
  return new Block{bytes, data, doing != Doing::Computing, -1};
}

void to_system(Block* block) {
  block->bytes < MAPPED_FROM_BYTES ? std::free(block->data) : (void)munmap(block->data, block->bytes);
  delete block;
}

struct Heap : allocator::Allocator {
  std::recursive_mutex mutex;
  BufferCache<Block> cache{PAGE_BYTES, [](Block* block) { return block->bytes; }, to_system};
  size_t active = 0, peak = 0, fresh = 0, cache_limit = 1ul << 50, memory_limit = 1ul << 50;
  long operation = 0;
  std::deque<std::pair<double, size_t>> highs; // Falling levels, each with when it was last held.

  allocator::Buffer malloc(size_t bytes) override {
    if (doing == Doing::Computing || !bytes) {
      return allocator::Buffer{from_system(bytes)};
    }
    bytes = bytes > PAGE_BYTES ? (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES : bytes;
    std::lock_guard lock(mutex);
    note_level();
    Block* block = cache.reuse_from_cache(bytes);
    if (!block) {
      size_t required = active + cache.cache_size() + bytes;
      size_t collect_at = std::min<double>(memory_limit, 0.95 * twin_settings.working_set_bytes);
      if (required >= collect_at) {
        cache.release_cached_buffers(required - collect_at);
      }
      block = from_system(bytes);
      if (doing == Doing::Encoding) {
        block->fresh_in = operation;
        fresh += bytes;
      }
    }
    active += block->bytes;
    if (doing == Doing::Python) {
      peak = std::max(peak, active);
    }
    if (cache.cache_size() > cache_limit) {
      cache.release_cached_buffers(cache.cache_size() - cache_limit);
    }
    return allocator::Buffer{block};
  }

  void free(allocator::Buffer buffer) override {
    auto block = static_cast<Block*>(buffer.ptr());
    if (!block) {
      return;
    }
    if (!block->is_counted || !block->bytes) {
      return to_system(block);
    }
    std::lock_guard lock(mutex);
    if (block->fresh_in == operation) { // A temporary of the CPU's kernel, which Metal's lacks.
      active -= block->bytes;
      fresh -= block->bytes;
      return to_system(block);
    }
    note_level();
    active -= block->bytes;
    cache.cache_size() < cache_limit ? cache.recycle_to_cache(block) : to_system(block);
  }

  size_t size(allocator::Buffer buffer) const override {
    return buffer.ptr() ? static_cast<Block*>(buffer.ptr())->bytes : 0;
  }

  // Call before the level can fall.
  void note_level() {
    size_t level = active + cache.cache_size() - fresh;
    while (!highs.empty() && highs.back().second <= level) {
      highs.pop_back();
    }
    highs.emplace_back(host_clock(), level);
    while (highs.front().first < host_clock() - twin_settings.lag_seconds) {
      highs.pop_front();
    }
  }
};

Heap& heap() {
  static auto* instance = new Heap; // Never destroyed, as arrays outlive static objects.
  return *instance;
}

} // namespace

size_t operation_done() {
  std::lock_guard lock(heap().mutex);
  heap().peak = std::max(heap().peak, heap().active);
  heap().operation++;
  return std::exchange(heap().fresh, 0);
}

bool over_limit() {
  return heap().active > heap().memory_limit;
}

// The most that MLX has held, with its cache, in the last `lag_seconds`.
extern "C" double twin_footprint() {
  std::lock_guard lock(heap().mutex);
  heap().note_level();
  return twin_settings.lag_seconds ? heap().highs.front().second : heap().highs.back().second;
}

} // namespace twin

namespace mlx::core {

allocator::Allocator& allocator::allocator() {
  return twin::heap();
}
void* allocator::Buffer::raw_ptr() {
  return ptr_ ? static_cast<twin::Block*>(ptr_)->data : nullptr;
}
size_t get_active_memory() {
  return twin::heap().active;
}
size_t get_peak_memory() {
  return twin::heap().peak;
}
void reset_peak_memory() {
  twin::heap().peak = 0;
}
size_t get_cache_memory() {
  return twin::heap().cache.cache_size();
}
size_t set_cache_limit(size_t limit) {
  return std::exchange(twin::heap().cache_limit, limit);
}
size_t get_memory_limit() {
  return twin::heap().memory_limit;
}
size_t set_memory_limit(size_t limit) {
  return std::exchange(twin::heap().memory_limit, limit);
}
void clear_cache() {
  std::lock_guard lock(twin::heap().mutex);
  twin::heap().note_level();
  twin::heap().cache.clear();
}

} // namespace mlx::core
