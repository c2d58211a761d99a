// Metal's command buffers: what they hold, when the encoder waits for them, and how long they take.
//
// The rules are those of mlx/backend/metal/eval.cpp and device.cpp, and of `eval_impl` in
// mlx/transforms.cpp. A buffer lets go of its memory only once the encoder has had to wait for it,
// which is the worst case. Time runs on two clocks, the host's and the GPU's.
#include <cstring>
#include <deque>
#include <set>
#include <unordered_set>

#include "mlx/scheduler.h"
#include "twin.h"

namespace twin {

Settings twin_settings;
Counts twin_counts;
thread_local Doing doing = Doing::Python;

namespace {

const std::set<std::string> VIEWS{
    "AsStrided", "Broadcast", "BroadcastAxes", "Contiguous", "Copy",    "CustomTransforms",
    "Depends",   "ExpandDims", "Flatten",      "Reshape",    "Slice",   "Split",
    "Squeeze",   "StopGradient", "Transpose",  "Unflatten",  "View"};
const std::set<std::string> PRODUCTS{"AddMM", "GatherMM", "GatherQMM", "Matmul", "QuantizedMatmul"};
constexpr size_t READABLE_BYTES = 65536; // In a dry run, results up to this size read as zeros.

struct CommandBuffer {
  std::vector<std::shared_ptr<array::Data>> held;
  std::unordered_set<const void*> touched;
  size_t kernels = 0, elements = 0;
  double seconds = 0, ends_at = 0;
  std::unordered_set<std::uintptr_t> results; // Of the `async_eval` that it ends.
  bool is_task = false; // Only a buffer that was committed for being full counts towards the limit.
};

struct Queue {
  CommandBuffer open;
  std::deque<CommandBuffer> in_flight;
  std::set<std::pair<std::string, Dtype::Val>> shaders;
  double host = 0, gpu = 0, python_since = 0, extra_flops = 0;
  int tasks = 0;

  void commit(bool is_task) {
    open.ends_at = gpu = std::max(gpu, host) + open.seconds;
    tasks += open.is_task = is_task;
    in_flight.push_back(std::exchange(open, {}));
  }

  void wait_for_oldest() {
    if (in_flight.front().ends_at > host) {
      host = in_flight.front().ends_at + twin_settings.wait_seconds;
    }
    tasks -= in_flight.front().is_task;
    in_flight.pop_front();
  }

  void wait_for_task() {
    for (int before = tasks; tasks == before;) {
      wait_for_oldest();
    }
  }

  void throttle() {
    if (tasks > twin_settings.in_flight || (tasks && over_limit())) {
      commit(false);
      do {
        wait_for_task();
      } while (tasks && over_limit());
    }
  }

  // Waits for the buffers up to the last that ends with one of these arrays, and not for later ones.
  void wait_for(const std::vector<array>& arrays) {
    auto ends_with_one = [&](const CommandBuffer& buffer) {
      return std::ranges::any_of(arrays, [&](auto& a) { return buffer.results.contains(a.id()); });
    };
    while (std::ranges::any_of(in_flight, ends_with_one)) {
      wait_for_oldest();
    }
  }

  void drain() {
    bool is_idle = !open.kernels && in_flight.empty();
    commit(false);
    twin_counts.waits += !is_idle;
    host = is_idle ? host : std::max(host, gpu + twin_settings.wait_seconds);
    in_flight.clear();
    tasks = 0;
  }

  // Adds the time that Python has taken since it last had its turn.
  void catch_up(bool counts = true) {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    double before = std::exchange(python_since, now.tv_sec + 1e-9 * now.tv_nsec);
    double seconds = counts * std::max(0.0, python_since - before);
    twin_counts.python_seconds += seconds;
    host += seconds;
  }
};

Queue& queue() {
  static auto* instance = new Queue;
  return *instance;
}

// The time inside is the model's, and not what this CPU takes.
struct InMlx : Now {
  InMlx() : Now(Doing::Encoding) { queue().catch_up(); }
  ~InMlx() { queue().catch_up(false); }
};

double flops_of(const array& out, const std::string& name) {
  auto& first = out.inputs()[0];
  if (name == "SegmentedMM") {
    return 2.0 * first.size() * out.shape(-1);
  }
  return PRODUCTS.count(name) ? 2.0 * out.size() * first.shape(-1) : 0;
}

// The share of the GPU's rate that a product reaches, which is less with too few tokens to fill it.
//
// Its tokens are all of its rows, also where they go to different experts, since one kernel runs
// them side by side. A weight's gradient sums over the tokens, so its first factor is transposed.
double share_of_the_rate(const array& product) {
  auto& first = product.inputs()[0];
  bool is_transposed = first.ndim() > 1 && first.shape(-1) > 1 && first.strides(-1) > 1;
  double tokens = is_transposed ? first.size() / first.shape(-2) : product.size() / product.shape(-1);
  return tokens < twin_settings.fill_tokens ? tokens / twin_settings.fill_tokens : 1;
}

void add_kernel(const array& out, const std::string& name, size_t fresh_bytes) {
  auto& q = queue();
  auto& s = twin_settings;
  double bytes = 0;
  for (auto& arrays : {out.inputs(), out.outputs()}) {
    for (auto& a : arrays) {
      bytes += a.data_size() * a.itemsize();
      q.open.elements += a.data_size() * q.open.touched.insert(a.buffer().ptr()).second;
    }
  }
  bool is_update = name.starts_with("Scatter") || name == "SliceUpdate";
  if (name == "Gather" || name == "GatherAxis") { // These read only what they return.
    bytes = 2.0 * out.nbytes();
  } else if (is_update && out.data_shared_ptr() == out.inputs()[0].data_shared_ptr()) {
    bytes = 3.0 * out.inputs().back().nbytes(); // In place, it touches only what it changes.
  }
  double products = out.inputs().empty() ? 0 : flops_of(out, name);
  double flops = products + std::exchange(q.extra_flops, 0);
  double idle_flops = products ? products / share_of_the_rate(out) - products : 0;
  twin_counts.kernels++;
  twin_counts.flops += flops;
  twin_counts.fresh_bytes += fresh_bytes;
  (products ? twin_counts.matmul_bytes : twin_counts.other_bytes) += bytes;
  q.open.kernels++;
  q.open.seconds += s.kernel_seconds + fresh_bytes / s.fresh_bytes_per_second +
      std::max((flops + idle_flops) / s.flops_per_second, bytes / s.bytes_per_second);
  q.host += s.encode_seconds + s.shader_seconds * q.shaders.emplace(name, out.dtype().val()).second;
}

void encode(array& out) {
  auto& q = queue();
  std::string name = out.primitive().name();
  auto is_donor = [&](const array& in) { return in.data_shared_ptr() == out.data_shared_ptr(); };
  bool is_in_place = std::ranges::any_of(out.inputs(), is_donor);
  if (name == "AddMM" && is_in_place) { // The CPU adds into the old buffer, and Metal does not.
    scratch(out.nbytes());
  }
  size_t fresh_bytes = operation_done();
  if (name == "Load" || out.primitive().stream() != default_stream(Device::cpu)) {
    return; // On a Mac too, files are read by the CPU.
  }
  for (auto& arrays : {out.inputs(), out.siblings()}) {
    for (auto& a : arrays) {
      if (!is_donor(a)) {
        q.open.held.push_back(a.data_shared_ptr());
      }
    }
  }
  if (!is_in_place || !VIEWS.count(name)) {
    add_kernel(out, name, fresh_bytes);
    for (auto& result : out.outputs()) {
      if (twin_settings.dry && result.buffer_size() <= READABLE_BYTES) {
        std::memset(result.buffer().raw_ptr(), 0, result.buffer_size());
      }
    }
  }
  auto& s = twin_settings;
  if (q.open.kernels > s.buffer_kernels || (q.open.elements >> 20) > s.buffer_elements) {
    q.commit(true);
  }
  q.throttle();
}

// Whether a graph only counts or indexes. Vision models read such results to find their shapes, so
// a dry run has to compute them.
bool is_bookkeeping(std::vector<array> waiting) {
  auto is_float = [](const array& a) { return issubdtype(a.dtype(), inexact); };
  if (std::ranges::any_of(waiting, is_float)) {
    return false;
  }
  std::unordered_set<std::uintptr_t> seen;
  while (!waiting.empty()) {
    array last = std::move(waiting.back());
    waiting.pop_back();
    if (last.dtype() != bool_ && last.nbytes() > READABLE_BYTES) {
      return false;
    }
    if (seen.insert(last.id()).second && last.status() == array::Status::unscheduled) {
      waiting.insert(waiting.end(), last.inputs().begin(), last.inputs().end());
    }
  }
  return true;
}

} // namespace

double host_clock() {
  return queue().host;
}

void scratch(size_t bytes) {
  queue().open.held.push_back(std::make_shared<array::Data>(allocator::malloc(bytes)));
}

void add_flops(double flops) {
  queue().extra_flops += flops;
}

// Lets `seconds` pass, and returns the host's clock.
extern "C" double twin_clock(double seconds) {
  queue().catch_up();
  return queue().host += seconds;
}

} // namespace twin

namespace mlx::core {

void eval(std::vector<array> outputs) {
  static auto real = twin::original<void(std::vector<array>)>(eval);
  auto is_ready = [](const array& a) { return a.status() == array::Status::available; };
  if (twin::doing != twin::Doing::Python || std::ranges::all_of(outputs, is_ready)) {
    return real(std::move(outputs));
  }
  twin::InMlx inside;
  auto is_unscheduled = [](const array& a) { return a.status() == array::Status::unscheduled; };
  if (std::ranges::none_of(outputs, is_unscheduled)) {
    twin::queue().wait_for(outputs);
    return real(std::move(outputs));
  }
  double& dry = twin::twin_settings.dry;
  double was_dry = std::exchange(dry, dry && !twin::is_bookkeeping(outputs));
  real(std::move(outputs));
  dry = was_dry;
  twin::queue().drain();
}

void async_eval(std::vector<array> outputs) {
  static auto real = twin::original<void(std::vector<array>)>(async_eval);
  twin::InMlx inside;
  std::unordered_set<std::uintptr_t> results;
  for (auto& output : outputs) {
    if (output.status() == array::Status::unscheduled) {
      results.insert(output.id());
    }
  }
  real(std::move(outputs));
  twin::queue().open.results = std::move(results);
  twin::queue().commit(false);
}

void synchronize(Stream stream) {
  if (stream == default_stream(Device::cpu)) {
    twin::InMlx inside;
    twin::queue().drain();
  }
}

void synchronize() {
  synchronize(default_stream(Device::cpu));
}

// Tasks run at once, so that every figure repeats. A dry run skips kernels, which are bound calls.
void scheduler::Scheduler::enqueue(Stream, std::function<void()> task) {
  if (!twin::twin_settings.dry || !std::strstr(task.target_type().name(), "_Bind")) {
    task();
  }
}

// `eval_impl` calls this after each operation, except inside a transform. That is our only hook.
void array::detach() {
  static auto real = reinterpret_cast<void (*)(array*)>(dlsym(RTLD_NEXT, "_ZN3mlx4core5array6detachEv"));
  bool has_run = has_primitive() && status() == Status::evaluated && data_shared_ptr();
  if (has_run && twin::doing == twin::Doing::Encoding) {
    twin::encode(*this);
  }
  real(this);
}

} // namespace mlx::core
