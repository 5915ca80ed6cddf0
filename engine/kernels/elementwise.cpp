#include "engine/kernels/elementwise.hpp"

#include "engine/core/errors.hpp"
#include "engine/kernels/promotion.hpp"
#include "engine/kernels/walk.hpp"

namespace gradsan::detail {
namespace {

constexpr int64_t buffer_length = 256;
constexpr int64_t threaded_from = 16384;

using Operands = List<const TensorImpl*>;

/// The loop that a map runs, and the types that it reads and writes.
struct Kernel {
  Kernel(const Map& map, DType common) : function(map.function) {
    if (!is_floating(common)) {
      loop = map.on_integers;
      reads = DType::int64;
    } else if (common == DType::float32 && map.on_floats != nullptr) {
      loop = map.on_floats;
      reads = DType::float32;
    } else {
      loop = map.on_doubles;
    }
    writes = map.gives_bool ? DType::boolean : reads;
  }

  const void* function;
  MapLoop loop;
  DType reads = DType::float64, writes;
};

/// Runs a kernel over rows of any type and step. Operand 0 is the result.
class BufferedRows {
 public:
  BufferedRows(const Kernel& kernel, Operands operands, const int64_t* steps)
      : kernel_(kernel), count_(operands.size()), steps_(steps) {
    for (size_t k = 0; k < count_; ++k) {
      const DType own = operands[k]->dtype, wanted = k == 0 ? kernel.writes : kernel.reads;
      const bool direct = own == wanted && (steps[k] == element_size(own) || operands[0]->numel == 1);
      converts_[k] = direct ? nullptr : k == 0 ? converter(own, wanted) : converter(wanted, own);
      buffered_ = buffered_ || !direct;
    }
  }

  void operator()(std::byte* const* pointers, int64_t length) {
    const int64_t chunk = buffered_ ? buffer_length : length;
    for (int64_t done = 0; done < length; done += chunk) {
      const int64_t count = std::min(chunk, length - done);
      const void* inputs[max_map_inputs];
      for (size_t k = 1; k < count_; ++k) {
        const std::byte* from = pointers[k] + done * steps_[k];
        inputs[k - 1] = converts_[k] != nullptr ? buffers_[k] : from;
        if (converts_[k] == nullptr || (steps_[k] == 0 && done > 0)) continue;
        converts_[k](buffers_[k], element_size(kernel_.reads), from, steps_[k], count);
      }
      std::byte* to = pointers[0] + done * steps_[0];
      kernel_.loop(kernel_.function, converts_[0] != nullptr ? buffers_[0] : to, inputs, count);
      if (converts_[0] != nullptr)
        converts_[0](to, steps_[0], buffers_[0], element_size(kernel_.writes), count);
    }
  }

 private:
  const Kernel& kernel_;
  size_t count_;
  const int64_t* steps_;
  bool buffered_ = false;
  Convert converts_[Walk::max_operands];
  alignas(64) std::byte buffers_[Walk::max_operands][buffer_length * sizeof(double)];
};

/// Small contiguous operands are one row, which needs no Walk.
bool run_as_one_row(const Kernel& kernel, Operands operands) {
  const int64_t count = operands[0]->numel;
  if (count >= threaded_from) return false;
  std::byte* pointers[Walk::max_operands];
  int64_t steps[Walk::max_operands];
  for (size_t k = 0; k < operands.size(); ++k) {
    const TensorImpl& operand = *operands[k];
    if (operand.numel != 1 && (operand.numel != count || !operand.contiguous)) return false;
    pointers[k] = operand.first_byte();
    steps[k] = operand.numel == 1 ? 0 : element_size(operand.dtype);
  }
  BufferedRows(kernel, operands, steps)(pointers, count);
  return true;
}

void run_kernel(const Kernel& kernel, Operands operands) {
  if (run_as_one_row(kernel, operands)) return;
  const Walk walk(operands);
  int64_t steps[Walk::max_operands];
  for (size_t k = 0; k < operands.size(); ++k) steps[k] = walk.step(k);
  parallel_for(walk.count(), 1, [&](int64_t begin, int64_t end) {
    walk.rows(begin, end, BufferedRows(kernel, operands, steps));
  });
}

Tensor make_result(Operands inputs, DType dtype) {
  IntList sizes = inputs[0]->sizes;
  Shape broadcast;
  bool contiguous = true;
  for (const TensorImpl* input : inputs) {
    contiguous = contiguous && input->contiguous;
    if (!input->sizes.empty() && IntList(input->sizes) != sizes) {
      sizes = broadcast = broadcast_sizes(sizes, input->sizes);
    }
  }
  const Tensor* destination = MapDestination::take();
  if (destination != nullptr && destination->dtype() == dtype && destination->sizes() == sizes) {
    return *destination;
  }
  return contiguous ? uninitialized(sizes, dtype)
                    : uninitialized_strided(sizes, strides_like(sizes, inputs), dtype);
}

}  // namespace

Tensor run_map(const Map& map, List<const Tensor*> inputs) {
  const TensorImpl* operands[Walk::max_operands] = {};
  Promotion promotion;
  for (size_t k = 0; k < inputs.size(); ++k) {
    TensorImpl& input = impl(*inputs[k]);
    require(!input.is_batched(), "this op cannot run under vmap");
    input.check_bounds();
    operands[k + 1] = &input;
    if (k >= map.first_promoted) promotion.add(input);
  }
  const DType common = map.on_integers != nullptr ? promotion.result() : floating_type(promotion.result());
  const Kernel kernel(map, common);
  Tensor result = make_result({operands + 1, inputs.size()}, map.gives_bool ? DType::boolean : common);
  if (impl(result).numel == 0) return result;
  operands[0] = &impl(result);

  // A float32 op that is computed in double still sees its operands as float32: 0.1f equals 0.1.
  Small<Tensor, max_map_inputs> rounded;
  for (size_t k = map.first_promoted; common == DType::float32 && k < inputs.size(); ++k) {
    if (kernel.reads == common || inputs[k]->dtype() == common) continue;
    operands[k + 1] = &impl(rounded.push_back(dense(*inputs[k], common)));
  }
  run_kernel(kernel, {operands, inputs.size() + 1});
  return result;
}

}  // namespace gradsan::detail
