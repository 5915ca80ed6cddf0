// Copies with the elements in another order.
#include "engine/ops/compose.hpp"

namespace gradsan {
using namespace detail;
namespace {

const Op flip_op({
    .schema = "flip(Tensor self, int[] dims)",
    .forward =
        [](Args a) {
          Tensor x = a[0].tensor();
          if (a[1].ints().empty()) return x.clone();
          dim_mask(a[1].ints(), x.dim());
          if (x.numel() <= 1) return x.clone();
          for (const int64_t dim : a[1].ints()) x = index_select(x, dim, arange(x.size(dim) - 1, -1, -1));
          return x;
        },
    .derivative = [](const Backward& s, const Tensor& grad, size_t) { return flip(grad, s[1].ints()); },
    .samples = "f(2,3) [1]; f(2,3,2) [0,-1]; f(3) []; f() [0]",
});

Tensor rolled(const Tensor& x, int64_t shift, int64_t dim) {
  const int64_t size = x.size(dim), rest = shift % size, moved = rest < 0 ? rest + size : rest;
  return cat({x.narrow(dim, size - moved, moved), x.narrow(dim, 0, size - moved)}, dim);
}

const Op roll_op({
    .schema = "roll(Tensor self, int[] shifts, int[] dims=[])",
    .composite =
        [](Args a) {
          Tensor x = a[0].tensor();
          const IntList shifts = a[1].ints(), dims = a[2].ints();
          require(shifts.size() == std::max<size_t>(dims.size(), 1), "the shifts ", shifts,
                  " do not match the dimensions ", dims);
          if (x.numel() <= 1) return x.clone();
          if (dims.empty()) return rolled(x.flatten(), shifts[0], 0).view(x.sizes());
          for (size_t i = 0; i < dims.size(); ++i) x = rolled(x, shifts[i], dims[i]);
          return x;
        },
    .samples = "f(2,3) [1] [1]; f(2,3) [-4]; f(3,4) [7,-1] [0,1]",
});

const Op rot90_op({
    .schema = "rot90(Tensor self, int k, int[] dims)",
    .composite =
        [](Args a) {
          const Tensor& x = a[0].tensor();
          const IntList dims = a[2].ints();
          require(dims.size() == 2, "a rotation takes two dimensions, not ", dims);
          const int64_t turns = a[1].integer() & 3;
          if (turns % 2 == 0) return flip(x, turns == 0 ? IntList() : dims);
          return flip(x, {dims[turns == 1 ? 1 : 0]}).transpose(dims[0], dims[1]);
        },
    .samples = "f(2,3) 1 [0,1]; f(2,3) 2 [0,1]; f(2,3) -1 [1,0]",
});

const Op repeat_op({
    .schema = "repeat(Tensor self, int[] repeats)",
    .composite =
        [](Args a) {
          const Tensor& x = a[0].tensor();
          const IntList repeats = a[1].ints();
          require(std::ssize(repeats) >= x.dim(), "the repeats ", repeats, " are too few for sizes ",
                  x.sizes());
          const Shape sizes = with_tail(Shape(repeats.size(), 1), x.dim(), x.sizes());
          Shape single, tiled, result;
          for (size_t d = 0; d < repeats.size(); ++d) {
            require(repeats[d] >= 0, "the repeats ", repeats, " must not be negative");
            single.append({1, sizes[d]});
            tiled.append({repeats[d], sizes[d]});
            result.push_back(checked_mul(repeats[d], sizes[d]));
          }
          return fresh(x.reshape(single).expand(tiled)).view(result);
        },
    .samples = "f(2,3) [2,1]; f(2) [2,1,3]; f(2) [1]; f() []; f(2) [0]",
});

// How far above the main diagonal each element of the last two dimensions lies.
Tensor diagonal_numbers(const Tensor& x) {
  const IntList sizes = last_sizes(x, 2);
  return arange(sizes[1]) - arange(sizes[0]).unsqueeze(1);
}

const Op tril_op({
    .schema = "tril(Tensor self, int diagonal=0)",
    .forward =
        [](Args a) {
          return masked_fill(a[0].tensor(), diagonal_numbers(a[0].tensor()) > a[1].integer(), 0);
        },
    .derivative = [](const Backward& s, const Tensor& grad, size_t) { return tril(grad, s[1].integer()); },
    .samples = "f(3,3); f(2,3,4) -1",
});

const Op triu_op({
    .schema = "triu(Tensor self, int diagonal=0)",
    .forward =
        [](Args a) {
          return masked_fill(a[0].tensor(), diagonal_numbers(a[0].tensor()) < a[1].integer(), 0);
        },
    .derivative = [](const Backward& s, const Tensor& grad, size_t) { return triu(grad, s[1].integer()); },
    .samples = "f(3,3); f(2,3,4) 1",
});

const Op diag_embed_op({
    .schema = "diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1)",
    .forward =
        [](Args a) {
          const int64_t offset = a[1].integer(), rank = a[0].tensor().dim() + 1;
          const int64_t side =
              checked_add(last_sizes(a[0].tensor(), 1)[0], checked_mul(offset, offset < 0 ? -1 : 1));
          const int64_t first = wrap_dim(a[2].integer(), rank), second = wrap_dim(a[3].integer(), rank);
          require(first != second, "the two dimensions must differ, but both are ", first);
          Shape sizes = with_tail(a[0].tensor().sizes(), 1, {});
          sizes.insert(std::min(first, second), side);
          sizes.insert(std::max(first, second), side);
          Tensor result = zeroed(sizes, a[0].tensor().dtype());
          copy_elements(result.diagonal(offset, first, second), a[0].tensor());
          return result;
        },
    .derivative = [](const Backward& s, const Tensor& grad,
                     size_t) { return grad.diagonal(s[1].integer(), s[2].integer(), s[3].integer()); },
    .samples = "f(3); f(2,2) -1 0 2",
});

const Op diagonal_copy_op({
    .schema = "diagonal_copy(Tensor self, int offset=0, int dim1=0, int dim2=1)",
    .composite =
        [](Args a) { return fresh(a[0].tensor().diagonal(a[1].integer(), a[2].integer(), a[3].integer())); },
    .samples = "f(3,4) 1",
});

const Op block_diag_op({
    .schema = "block_diag(Tensor[] tensors)",
    .composite =
        [](Args a) {
          Tensors blocks;
          int64_t width = 0, before = 0;
          for (const Tensor& x : a[0].tensors()) {
            blocks.push_back(x.dim() < 2 ? x.reshape({1, x.numel()}) : with_rank(x, 2, "a block"));
            width = checked_add(width, blocks.back().size(1));
          }
          for (Tensor& block : blocks) {
            const int64_t own = block.size(1);
            block = constant_pad(block, {before, width - before - own});
            before += own;
          }
          return blocks.empty() ? empty({1, 0}) : cat(blocks);
        },
    .samples = "{f(2,3) f(2) f()}",
});

// Cuts the last three dimensions into `parts`, puts these in `order`, and joins them to `joined`.
Tensor shuffled(const Tensor& x, IntList parts, IntList order, IntList joined) {
  Shape permutation;
  for (int64_t d = 0; d < x.dim() - 3; ++d) permutation.push_back(d);
  for (const int64_t d : order) permutation.push_back(x.dim() - 3 + d);
  return fresh(x.reshape(with_tail(x.sizes(), 3, parts)).permute(permutation))
      .view(with_tail(x.sizes(), 3, joined));
}

int64_t divided(int64_t size, int64_t factor) {
  require(factor > 0 && size % factor == 0, "a size of ", size, " cannot be divided by ", factor);
  return size / factor;
}

const Op pixel_shuffle_op({
    .schema = "pixel_shuffle(Tensor self, int upscale_factor)",
    .composite =
        [](Args a) {
          const IntList image = last_sizes(a[0].tensor(), 3);
          const int64_t r = a[1].integer(), channels = divided(divided(image[0], r), r);
          return shuffled(a[0].tensor(), {channels, r, r, image[1], image[2]}, {0, 3, 1, 4, 2},
                          {channels, checked_mul(image[1], r), checked_mul(image[2], r)});
        },
    .samples = "f(1,8,2,1) 2",
});

const Op pixel_unshuffle_op({
    .schema = "pixel_unshuffle(Tensor self, int downscale_factor)",
    .composite =
        [](Args a) {
          const IntList image = last_sizes(a[0].tensor(), 3);
          const int64_t r = a[1].integer(), height = divided(image[1], r), width = divided(image[2], r);
          return shuffled(a[0].tensor(), {image[0], height, r, width, r}, {0, 2, 4, 1, 3},
                          {checked_mul(checked_mul(image[0], r), r), height, width});
        },
    .samples = "f(1,2,4,2) 2",
});

const Op channel_shuffle_op({
    .schema = "channel_shuffle(Tensor self, int groups)",
    .composite =
        [](Args a) {
          const int64_t channels = a[0].tensor().size(1), groups = a[1].integer();
          return index_select(a[0].tensor(), 1,
                              arange(channels).view({groups, divided(channels, groups)}).t().flatten());
        },
    .samples = "f(2,6,2) 3",
});

}  // namespace

Tensor flip(const Tensor& x, IntList dims, CallSite where) { return flip_op({x, dims}, where); }
Tensor roll(const Tensor& x, IntList shifts, IntList dims, CallSite where) {
  return roll_op({x, shifts, dims}, where);
}
Tensor repeat(const Tensor& x, IntList repeats, CallSite where) { return repeat_op({x, repeats}, where); }
Tensor tril(const Tensor& x, int64_t diagonal, CallSite where) { return tril_op({x, diagonal}, where); }
Tensor triu(const Tensor& x, int64_t diagonal, CallSite where) { return triu_op({x, diagonal}, where); }
Tensor diag_embed(const Tensor& x, int64_t offset, CallSite where) {
  return diag_embed_op({x, offset}, where);
}
Tensor pixel_shuffle(const Tensor& x, int64_t factor, CallSite where) {
  return pixel_shuffle_op({x, factor}, where);
}
Tensor pixel_unshuffle(const Tensor& x, int64_t factor, CallSite where) {
  return pixel_unshuffle_op({x, factor}, where);
}

}  // namespace gradsan
