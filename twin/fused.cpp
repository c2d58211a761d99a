// Metal's fused kernels, where the CPU back end falls back to a graph of plain operations.
//
// Each is one operation here too, with the buffers that Metal's takes and the inputs that its
// backward keeps alive. The values come from the CPU's fallback, which runs off the books.
#include <cstring>
#include <set>
#include <unordered_map>

#include "mlx/config.h"
#include "twin.h"

namespace twin {
namespace {

using Arrays = std::vector<array>;

// What one direction of a kernel costs, beside its inputs and outputs.
struct Cost {
  double flops = 0;
  size_t scratch_bytes = 0;
};

struct Kernel {
  std::string name;
  std::function<Arrays(const Arrays&)> compute;
  Cost forward, backward;
  bool in_place = false;        // Its first input may become its output.
  bool is_linear = false;       // Its backward reads the cotangent in place of the first input.
  bool reads_output = false;    // Its backward reads its first output.
  bool heads_inside = false;    // Its output lies in memory as (rows, tokens, heads, dims).
  bool is_rebuilt = false;      // Its backward is that of plain operations, which run again.
};

Arrays apply(const Kernel& kernel, const Arrays& inputs, const Arrays& like);

class Fused : public Primitive {
 public:
  explicit Fused(Kernel kernel) : Primitive(default_stream(Device::cpu)), kernel_(std::move(kernel)) {}

  const char* name() const override { return kernel_.name.c_str(); }

  void eval_gpu(const Arrays&, Arrays&) override {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    Arrays values = twin_settings.dry ? Arrays{} : compute(inputs);
    for (size_t i = 0; i < outputs.size(); i++) {
      place(outputs[i], inputs[0], i == 0);
      if (!values.empty()) {
        std::memcpy(outputs[i].data<char>(), values[i].data<char>(), outputs[i].nbytes());
      }
    }
    scratch(kernel_.forward.scratch_bytes);
    add_flops(kernel_.forward.flops);
  }

  Arrays vjp(const Arrays& primals, const Arrays& cotangents, const std::vector<int>& argnums,
             const Arrays& outputs) override {
    if (kernel_.is_rebuilt) {
      Arrays all = mlx::core::vjp(kernel_.compute, primals, cotangents).second, chosen;
      for (int number : argnums) {
        chosen.push_back(all[number]);
      }
      return chosen;
    }
    Kernel backward{kernel_.name + "VJP", nullptr, kernel_.backward, {}, kernel_.in_place};
    backward.compute = [forward = kernel_.compute, argnums, count = primals.size(),
                        results = outputs.size()](const Arrays& inputs) {
      auto traced = [&](const Arrays& chosen) {
        Arrays all(inputs.begin(), inputs.begin() + count);
        for (size_t i = 0; i < argnums.size(); i++) {
          all[argnums[i]] = chosen[i];
        }
        return forward(all);
      };
      Arrays chosen;
      for (int number : argnums) {
        chosen.push_back(inputs[number]);
      }
      return mlx::core::vjp(traced, chosen, Arrays(inputs.end() - results, inputs.end())).second;
    };
    Arrays inputs = primals, like;
    if (kernel_.is_linear) {
      inputs[0] = cotangents[0];
    }
    if (kernel_.reads_output) {
      inputs.push_back(outputs[0]);
    }
    inputs.insert(inputs.end(), cotangents.begin(), cotangents.end());
    for (int number : argnums) {
      like.push_back(primals[number]);
    }
    return apply(backward, inputs, like);
  }

  std::vector<Dtype> dtypes;

 private:
  Arrays compute(const Arrays& inputs) {
    Now off_the_books(Doing::Computing);
    Arrays aliases;
    for (auto& input : inputs) {
      aliases.push_back(array(input.shape(), input.dtype(), nullptr, {}));
      aliases.back().copy_shared_buffer(input);
      aliases.back().set_status(array::Status::available);
    }
    Arrays values = kernel_.compute(aliases);
    for (size_t i = 0; i < values.size(); i++) {
      array value = astype(values[i], dtypes[i]);
      values[i] = contiguous(kernel_.heads_inside ? swapaxes(value, 1, 2) : value);
    }
    eval(values);
    return values;
  }

  void place(array& out, const array& first, bool may_reuse) {
    bool is_alike = first.shape() == out.shape() && first.dtype() == out.dtype();
    if (may_reuse && kernel_.in_place && is_alike && first.flags().row_contiguous && first.is_donatable()) {
      out.copy_shared_buffer(first);
    } else if (kernel_.heads_inside) {
      int64_t dims = out.shape(3), token = dims * out.shape(1), row = token * out.shape(2);
      out.set_data(allocator::malloc(out.nbytes()), out.size(), {row, dims, token, 1}, {true, false, false});
    } else {
      out.set_data(allocator::malloc(out.nbytes()));
    }
  }

  Kernel kernel_;
};

// The kernel's lazy outputs, which have the shapes and types of `like`.
Arrays apply(const Kernel& kernel, const Arrays& inputs, const Arrays& like) {
  auto primitive = std::make_shared<Fused>(kernel);
  std::vector<Shape> shapes;
  for (auto& example : like) {
    shapes.push_back(example.shape());
    primitive->dtypes.push_back(example.dtype());
  }
  return array::make_arrays(shapes, primitive->dtypes, primitive, inputs);
}

array shaped(Shape shape, Dtype dtype) {
  return array(std::move(shape), dtype, nullptr, {});
}

// A norm whose `parameters` are a weight, or a weight and a bias, and may be missing.
template <class Compute>
array norm(const char* name, const array& x, std::vector<std::optional<array>> parameters, Compute compute) {
  Dtype dtype = x.dtype();
  for (auto& parameter : parameters) {
    dtype = parameter ? promote_types(dtype, parameter->dtype()) : dtype;
  }
  Arrays inputs{astype(x, dtype)};
  for (auto& parameter : parameters) {
    float neutral = inputs.size() == 1;
    inputs.push_back(parameter ? astype(*parameter, dtype) : array(neutral, dtype));
  }
  // The backward sums the weight's gradient in up to 512 groups of rows, needed or not.
  size_t partial_sums = std::min<size_t>(x.size(), 512 * x.shape(-1)) * bool(parameters[0]);
  Kernel kernel{name, compute, {}, {0, partial_sums * dtype.size()}, true};
  return apply(kernel, inputs, {inputs[0]})[0];
}

std::optional<array> unless_scalar(const array& parameter) {
  return parameter.ndim() ? std::optional(parameter) : std::nullopt;
}

// MLX asks whether any gradient transform is active, which its library keeps to itself.
bool is_training(const array& q, const array& k, const array& v) {
  return q.is_tracer() || k.is_tracer() || v.is_tracer();
}

// MLX's switch that turns the fused backward off. The forward is then chosen as in inference.
bool attention_is_rebuilt() {
  return config::get("MLX_SDPA_VJP_FALLBACK", 0);
}

bool needs_fused_backward(const array& q, const array& k, const array& v) {
  return is_training(q, k, v) && !attention_is_rebuilt();
}

bool attention_is_fused(const array& q, const array& k, const array& v, bool is_plain) {
  static const std::set<int> small{64, 72, 80, 96, 128}, large{192, 256};
  int dims = q.shape(3);
  if (dims != v.shape(3) && !(dims == 96 && v.shape(3) == 64)) {
    return false;
  }
  if (needs_fused_backward(q, k, v)) {
    return is_plain && q.shape(2) <= k.shape(2) && (small.count(dims) || large.count(dims));
  }
  return small.count(dims); // For the large ones MLX finds plain operations faster.
}

Cost attention_backward(const array& q, const array& k, double flops) {
  // It works in tiles of up to 1,024 x 1,024, and holds the scores of one and their gradient.
  size_t tile = size_t(q.shape(0)) * q.shape(1) * std::min(q.shape(2), 1024) * std::min(k.shape(2), 1024);
  // It also makes its inputs row-contiguous, which the output, its cotangent and v are not.
  return {2.5 * flops, 2 * tile * q.itemsize() + 2 * q.nbytes() + k.nbytes()};
}

// Metal gathers products in half precision, which the CPU refuses. MLX's gradient rule still holds.
class HalfGatherMM : public Fused {
 public:
  explicit HalfGatherMM(const array& wide)
      : Fused({"GatherMM", [wide = wide.primitive_ptr(), shape = wide.shape()](const Arrays& in) {
                 return Arrays{array(shape, float32, wide, {astype(in[0], float32), astype(in[1], float32), in[2], in[3]})};
               }}),
        wide_(wide.primitive_ptr()) {}

  Arrays vjp(const Arrays& primals, const Arrays& cotangents, const std::vector<int>& argnums,
             const Arrays& outputs) override {
    return wide_->vjp(primals, cotangents, argnums, outputs);
  }

 private:
  std::shared_ptr<Primitive> wide_;
};

// The graph behind `result`, built again on other inputs. `copies` starts with those, by id.
array rebuilt(const array& result, std::unordered_map<std::uintptr_t, array>& copies) {
  if (!copies.count(result.id()) && result.has_primitive()) {
    Arrays inputs, outputs = result.outputs();
    std::vector<Shape> shapes;
    std::vector<Dtype> dtypes;
    for (auto& input : result.inputs()) {
      inputs.push_back(rebuilt(input, copies));
    }
    for (auto& output : outputs) {
      shapes.push_back(output.shape());
      dtypes.push_back(output.dtype());
    }
    Arrays again = array::make_arrays(shapes, dtypes, result.primitive_ptr(), inputs);
    for (size_t i = 0; i < outputs.size(); i++) {
      copies.emplace(outputs[i].id(), again[i]);
    }
  }
  return copies.count(result.id()) ? copies.at(result.id()) : result;
}

// What `mx.fast.metal_kernel` makes: all from `inputs` to `results` as one kernel with no gradient.
class CustomKernel : public Fused {
 public:
  CustomKernel(const Arrays& inputs, const Arrays& results)
      : Fused({"CustomKernel", [inputs, results](const Arrays& given) {
                 std::unordered_map<std::uintptr_t, array> copies;
                 for (size_t i = 0; i < inputs.size(); i++) {
                   copies.emplace(inputs[i].id(), given[i]);
                 }
                 Arrays values;
                 for (auto& result : results) {
                   values.push_back(rebuilt(result, copies));
                 }
                 return values;
               }}) {}

  Arrays vjp(const Arrays& primals, const Arrays& cotangents, const std::vector<int>& argnums,
             const Arrays& outputs) override {
    return Primitive::vjp(primals, cotangents, argnums, outputs); // MLX's own error.
  }
};

thread_local bool next_depends_is_a_kernel = false;

} // namespace

// ctypes cannot pass arrays, so custom_kernels.py hands them over through `mx.depends`.
extern "C" void twin_make_next_depends_a_kernel() {
  next_depends_is_a_kernel = true;
}

} // namespace twin

namespace mlx::core {

std::vector<array> depends(const std::vector<array>& results, const std::vector<array>& inputs) {
  static auto real = twin::original(depends);
  if (!std::exchange(twin::next_depends_is_a_kernel, false)) {
    return real(results, inputs);
  }
  auto primitive = std::make_shared<twin::CustomKernel>(inputs, results);
  std::vector<Shape> shapes;
  for (auto& result : results) {
    shapes.push_back(result.shape());
    primitive->dtypes.push_back(result.dtype());
  }
  return array::make_arrays(shapes, primitive->dtypes, primitive, inputs);
}

array gather_mm(array a, array b, std::optional<array> left, std::optional<array> right, bool is_sorted, StreamOrDevice s) {
  static auto real = twin::original(gather_mm);
  array out = real(std::move(a), std::move(b), std::move(left), std::move(right), is_sorted, s);
  if (out.dtype() == float32 || std::strcmp(out.primitive().name(), "GatherMM")) {
    return out;
  }
  auto primitive = std::make_shared<twin::HalfGatherMM>(out);
  primitive->dtypes = {out.dtype()};
  return array(out.shape(), out.dtype(), primitive, out.inputs());
}

} // namespace mlx::core

namespace mlx::core::fast {

using twin::Arrays, twin::Kernel, twin::original, twin::shaped, twin::unless_scalar;
using Optional = std::optional<array>;

array rms_norm(const array& x, const Optional& weight, float eps, StreamOrDevice) {
  static auto real = original(rms_norm);
  return twin::norm("RMSNorm", x, {weight}, [eps](const Arrays& in) {
    return Arrays{real(in[0], unless_scalar(in[1]), eps, {})};
  });
}

array layer_norm(const array& x, const Optional& weight, const Optional& bias, float eps, StreamOrDevice) {
  static auto real = original(layer_norm);
  return twin::norm("LayerNorm", x, {weight, bias}, [eps](const Arrays& in) {
    return Arrays{real(in[0], unless_scalar(in[1]), unless_scalar(in[2]), eps, {})};
  });
}

array rope(const array& x, int dims, bool traditional, std::optional<float> base, float scale,
           const array& offset, const Optional& freqs, StreamOrDevice) {
  using Rope = array(const array&, int, bool, std::optional<float>, float, const array&, const Optional&, StreamOrDevice);
  static auto real = original<Rope>(rope);
  auto compute = [=](const Arrays& in) {
    return Arrays{real(in[0], dims, traditional, base, scale, in[1], unless_scalar(in[2]), {})};
  };
  Kernel kernel{.name = "RoPE", .compute = compute, .in_place = true, .is_linear = true};
  return twin::apply(kernel, {x, offset, stop_gradient(freqs.value_or(offset.ndim() ? array(0) : offset))}, {x})[0];
}

array rope(const array& x, int dims, bool traditional, std::optional<float> base, float scale,
           int offset, const Optional& freqs, StreamOrDevice) {
  return rope(x, dims, traditional, base, scale, array(offset), freqs);
}

array cross_entropy(const array& logits, const array& targets, StreamOrDevice) {
  static auto real = original(cross_entropy);
  auto compute = [](const Arrays& in) { return Arrays{real(astype(in[0], float32), in[1], {})}; };
  Kernel kernel{.name = "CrossEntropy", .compute = compute, .in_place = true, .reads_output = true};
  return twin::apply(kernel, {logits, targets}, {shaped(targets.shape(), float32)})[0];
}

array scaled_dot_product_attention(
    const array& q, const array& k, const array& v, const float scale, int window, const std::string& mode,
    Optional mask, const Optional& sinks, bool force_fused, StreamOrDevice s) {
  static auto real = original(scaled_dot_product_attention);
  if (!twin::attention_is_fused(q, k, v, !mask && window < 0)) {
    return real(q, k, v, scale, window, mode, mask, sinks, force_fused, s); // As on Metal.
  }
  if (twin::needs_fused_backward(q, k, v) && (sinks || q.shape(2) <= 8)) {
    throw std::runtime_error("Metal's fused attention has no backward for sinks or 8 queries.");
  }
  Dtype dtype = promote_types(q.dtype(), promote_types(k.dtype(), v.dtype()));
  Arrays inputs{astype(q, dtype), astype(k, dtype), astype(v, dtype)};
  for (auto& extra : {mask, sinks}) {
    if (extra) {
      inputs.push_back(*extra);
    }
  }
  auto compute = [=, masked = bool(mask), sinking = bool(sinks)](const Arrays& in) {
    Optional given = masked ? Optional(in[3]) : std::nullopt;
    Optional last = sinking ? Optional(in.back()) : std::nullopt;
    return Arrays{real(in[0], in[1], in[2], scale, window, mode, given, last, false, {})};
  };
  double keys = k.shape(2) - (mode == "causal" ? q.shape(2) / 2.0 : 0); // The mean that a query sees.
  double flops = 4 * keys * q.size();
  Kernel kernel{.name = "Attention", .compute = compute, .forward = {flops},
                .backward = twin::attention_backward(inputs[0], inputs[1], flops),
                .reads_output = true, .heads_inside = true, .is_rebuilt = twin::attention_is_rebuilt()};
  return twin::apply(kernel, inputs, {shaped({q.shape(0), q.shape(1), q.shape(2), v.shape(3)}, dtype)})[0];
}

Arrays gated_delta_update(const array& q, const array& k, const array& v, const array& gates, const array& beta,
                          const Optional& state, const Optional& mask, StreamOrDevice s) {
  static auto real = original(gated_delta_update);
  static const std::set<std::pair<int, int>> heads{{16, 16}, {16, 32}, {16, 48}, {16, 64}, {24, 24}, {32, 32}};
  if (mask || q.shape(3) != 128 || v.shape(3) != 128 || !heads.count({q.shape(2), v.shape(2)})) {
    return real(q, k, v, gates, beta, state, mask, s); // As on Metal.
  }
  array start = state ? astype(*state, float32) : zeros({v.shape(0), v.shape(2), 128, 128}, float32);
  auto compute = [](const Arrays& in) { return real(in[0], in[1], in[2], in[3], in[4], in[5], {}, {}); };
  double flops = 8.0 * 128 * v.size();
  // The backward runs the scan again, stores every sixteenth state, and sums in float32.
  size_t scratch = start.nbytes() * ((q.shape(1) + 15) / 16) + 4 * (q.size() + k.size() + v.size());
  Kernel kernel{"GatedDelta", compute, {flops}, {4 * flops, scratch}};
  return twin::apply(kernel, {q, k, v, gates, beta, start}, {shaped(v.shape(), q.dtype()), start});
}

} // namespace mlx::core::fast
