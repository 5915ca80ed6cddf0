// Padding with a constant, a reflection or the edge.
#include "engine/ops/compose.hpp"

namespace gradsan {
using namespace detail;
namespace {

struct Margin {
  int64_t dim, before, after, size, padded;
};

Small<Margin, 3> margins(const Tensor& x, IntList padding) {
  require(padding.size() % 2 == 0 && std::ssize(padding) <= 2 * x.dim(), "the padding ", padding,
          " must have at most one pair for each dimension of ", x.sizes());
  Small<Margin, 3> result;
  for (int64_t i = 0; i < std::ssize(padding) / 2; ++i) {
    const int64_t dim = x.dim() - 1 - i, before = padding[2 * i], after = padding[2 * i + 1],
                  size = x.size(dim);
    const int64_t padded = checked_add(checked_add(size, before), after);
    require(padded >= 0 && std::min(before, after) > std::numeric_limits<int64_t>::min(), "the padding ",
            padding, " removes more than there is of ", x.sizes());
    result.push_back({dim, before, after, size, padded});
  }
  return result;
}

Tensor constant_pad_forward(Args a) {
  Tensor source = a[0].tensor();
  const auto all = margins(source, a[1].ints());
  Shape sizes(source.sizes());
  for (const Margin& margin : all) sizes[margin.dim] = margin.padded;
  Tensor result = full(sizes, a[2].operand(), source.dtype());
  Tensor inside = result;
  for (const auto& [dim, before, after, size, padded] : all) {
    const int64_t kept = checked_add(size + std::min<int64_t>(before, 0), std::min<int64_t>(after, 0));
    if (kept <= 0) return result;
    source = source.narrow(dim, std::max<int64_t>(-before, 0), kept);
    inside = inside.narrow(dim, std::max<int64_t>(before, 0), kept);
  }
  copy_elements(inside, source);
  return result;
}

const Op constant_pad_op({
    .schema = "constant_pad_nd(Tensor self, int[] pad, Scalar value=0)",
    .forward = constant_pad_forward,
    .derivative =
        [](const Backward& s, const Tensor& grad, size_t) {
          Shape opposite(s[1].ints());
          for (int64_t& amount : opposite) amount = -amount;
          return constant_pad(grad, opposite);
        },
    .samples = "f(2,3) [1,2]; f(3,4) [-1,2,1,-1] 1.5; f(2) []; f(2) [-2,1]",
});

// For each padded position, the one that it copies.
using Sources = Tensor (*)(const Margin&);

Tensor unpadded_positions(const Margin& margin) { return arange(margin.padded) - margin.before; }

Tensor reflected(const Margin& margin) {
  require(std::max(margin.before, margin.after) < margin.size, "a reflection of ",
          std::max(margin.before, margin.after), " needs a larger size than ", margin.size);
  return (margin.size - 1) - abs((margin.size - 1) - abs(unpadded_positions(margin)));
}

Tensor replicated(const Margin& margin) { return clamp(unpadded_positions(margin), 0, margin.size - 1); }

template <Sources sources>
Tensor pad(Args a) {
  Tensor x = a[0].tensor();
  require(!a[1].ints().empty(), "the padding is empty");
  for (const Margin& margin : margins(x, a[1].ints())) x = index_select(x, margin.dim, sources(margin));
  return x;
}

template <Sources sources>
Tensor pad_backward(Args a) {
  Tensor grad = a[0].tensor();
  require(!a[2].ints().empty(), "the padding is empty");
  for (const Margin& margin : margins(a[1].tensor(), a[2].ints())) {
    grad = index_spread(grad, margin.dim, sources(margin), margin.size);
  }
  return grad;
}

// Each takes any number of pairs.
const Op reflection_ops[] = {
    OpDef{.schema = "reflection_pad1d(Tensor self, int[] padding)",
          .composite = pad<reflected>,
          .samples = "f(2,4) [3,1]"},
    OpDef{.schema = "reflection_pad2d(Tensor self, int[] padding)",
          .composite = pad<reflected>,
          .samples = "f(1,3,3) [2,0,-1,1]"},
    OpDef{.schema = "reflection_pad3d(Tensor self, int[] padding)",
          .composite = pad<reflected>,
          .samples = "f(1,2,2,2) [1,0,0,1,1,1]"},
    OpDef{.schema = "reflection_pad3d_backward(Tensor grad_output, Tensor self, int[] padding)",
          .composite = pad_backward<reflected>,
          .samples = "f(1,2,3,3) f(1,2,2,2) [1,0,0,1,0,0]"},
    OpDef{.schema = "reflection_pad1d_backward(Tensor grad_output, Tensor self, int[] padding)",
          .composite = pad_backward<reflected>,
          .samples = "f(2,6) f(2,3) [2,1]"},
    OpDef{.schema = "reflection_pad2d_backward(Tensor grad_output, Tensor self, int[] padding)",
          .composite = pad_backward<reflected>,
          .samples = "f(1,3,4) f(1,2,2) [1,1,0,1]"},
};

const Op replication_ops[] = {
    OpDef{.schema = "replication_pad1d(Tensor self, int[] padding)",
          .composite = pad<replicated>,
          .samples = "f(2,3) [4,1]"},
    OpDef{.schema = "replication_pad2d(Tensor self, int[] padding)",
          .composite = pad<replicated>,
          .samples = "f(1,3,3) [2,0,-1,1]"},
    OpDef{.schema = "replication_pad3d(Tensor self, int[] padding)",
          .composite = pad<replicated>,
          .samples = "f(1,2,1,2) [1,0,0,2,1,1]"},
    OpDef{.schema = "replication_pad3d_backward(Tensor grad_output, Tensor self, int[] padding)",
          .composite = pad_backward<replicated>,
          .samples = "f(1,2,3,3) f(1,2,2,2) [1,0,0,1,0,0]"},
    OpDef{.schema = "replication_pad1d_backward(Tensor grad_output, Tensor self, int[] padding)",
          .composite = pad_backward<replicated>,
          .samples = "f(2,6) f(2,3) [2,1]"},
    OpDef{.schema = "replication_pad2d_backward(Tensor grad_output, Tensor self, int[] padding)",
          .composite = pad_backward<replicated>,
          .samples = "f(1,3,4) f(1,2,2) [1,1,0,1]"},
};

}  // namespace

Tensor constant_pad(const Tensor& x, IntList padding, double value, CallSite where) {
  return constant_pad_op({x, padding, value}, where);
}
Tensor reflection_pad(const Tensor& x, IntList padding, CallSite where) {
  const Entry entry("reflection_pad", where);
  return reflection_ops[0]({x, padding});
}
Tensor replication_pad(const Tensor& x, IntList padding, CallSite where) {
  const Entry entry("replication_pad", where);
  return replication_ops[0]({x, padding});
}

}  // namespace gradsan
