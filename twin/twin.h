// What the twin's three parts share: the allocator, the command queue and the fused kernels.
//
// The library is loaded before MLX's own, so its definitions of MLX's functions take their place.
#pragma once

#include <dlfcn.h>

#include "mlx/mlx.h"
#include "mlx/primitives.h"

namespace twin {

using namespace mlx::core;

// Python reads and writes these two through ctypes. See `Settings` and `Counts` in native.py.
struct Settings {
  double dry, in_flight, buffer_kernels, buffer_elements, working_set_bytes, lag_seconds;
  double flops_per_second, bytes_per_second, fresh_bytes_per_second;
  double kernel_seconds, encode_seconds, wait_seconds, shader_seconds, fill_tokens;
};
struct Counts {
  double kernels, waits, flops, matmul_bytes, other_bytes, fresh_bytes, python_seconds;
};
extern "C" Settings twin_settings;
extern "C" Counts twin_counts;

// What this thread is in the middle of. While `Computing` the values of a fused kernel with the
// CPU's fallback, nothing is counted, since Metal would do none of that work.
enum class Doing { Python, Encoding, Computing };
extern thread_local Doing doing;

struct Now {
  explicit Now(Doing what) : before(std::exchange(doing, what)) {}
  ~Now() { doing = before; }
  Doing before;
};

// The allocator. An operation has been encoded: returns the bytes that it took from the system.
size_t operation_done();
bool over_limit();

// The queue. `scratch` is memory that a kernel holds until its command buffer completes.
double host_clock();
void scratch(size_t bytes);
void add_flops(double flops);

// MLX's own version of a function that we replace.
template <class Function>
Function* original(Function* ours) {
  Dl_info symbol;
  dladdr(reinterpret_cast<void*>(ours), &symbol);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, symbol.dli_sname));
}

} // namespace twin
