// The functions of neural networks, after torch.nn.functional. An undefined Tensor is PyTorch's None.
#pragma once

#include "gradsan/reductions.hpp"

namespace gradsan {

// Activations.
Tensor softmax(const Tensor& x, std::int64_t dim, CallSite where = {});
Tensor log_softmax(const Tensor& x, std::int64_t dim, CallSite where = {});
/// `approximate` is "none" or "tanh".
Tensor gelu(const Tensor& x, std::string_view approximate = "none", CallSite where = {});
Tensor silu(const Tensor& x, CallSite where = {});
Tensor mish(const Tensor& x, CallSite where = {});
Tensor elu(const Tensor& x, double alpha = 1, CallSite where = {});
Tensor softplus(const Tensor& x, double beta = 1, double threshold = 20, CallSite where = {});
Tensor log_sigmoid(const Tensor& x, CallSite where = {});
Tensor glu(const Tensor& x, std::int64_t dim = -1, CallSite where = {});
Tensor leaky_relu(const Tensor& x, double slope = 0.01, CallSite where = {});
Tensor leaky_relu_(const Tensor& x, double slope = 0.01, CallSite where = {});
/// `slope` has one element, or one for each channel in dimension 1.
Tensor prelu(const Tensor& x, const Tensor& slope, CallSite where = {});
Tensor hardtanh(const Tensor& x, double low = -1, double high = 1, CallSite where = {});
Tensor hardsigmoid(const Tensor& x, CallSite where = {});
Tensor hardswish(const Tensor& x, CallSite where = {});
Tensor hardswish_(const Tensor& x, CallSite where = {});
Tensor hardshrink(const Tensor& x, double limit = 0.5, CallSite where = {});
Tensor softshrink(const Tensor& x, double limit = 0.5, CallSite where = {});
Tensor dropout(const Tensor& x, double probability = 0.5, bool training = true, CallSite where = {});

// Lookups.
Tensor embedding(const Tensor& weight, const Tensor& indices, std::optional<std::int64_t> padding_index = {},
                 CallSite where = {});
enum class BagMode : std::uint8_t { sum, mean, max };
Tensor embedding_bag(const Tensor& weight, const Tensor& indices, const Tensor& offsets,
                     BagMode mode = BagMode::mean, CallSite where = {});

// Images of one to three spatial dimensions: [batch, channels, ...]. In options, one number serves them all.
struct ConvolutionOptions {
  std::vector<std::int64_t> stride{1}, padding{0}, dilation{1};
  std::int64_t groups = 1;
  bool transposed = false;
  std::vector<std::int64_t> output_padding{0};
};
Tensor convolution(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                   const ConvolutionOptions& options = {}, CallSite where = {});

struct WindowOptions {
  std::vector<std::int64_t> stride;  ///< Default: the kernel in pooling, 1 in `im2col` and `col2im`.
  std::vector<std::int64_t> padding{0};
  std::vector<std::int64_t> dilation{1};  ///< Not for `avg_pool`.
  bool ceil_mode = false;                 ///< For pooling.
  bool count_include_pad = true;          ///< For `avg_pool`.
};
/// `kernel` and `sizes` have one number for each spatial dimension.
Tensor max_pool(const Tensor& x, IntList kernel, const WindowOptions& options = {}, CallSite where = {});
Tensor avg_pool(const Tensor& x, IntList kernel, const WindowOptions& options = {}, CallSite where = {});
Tensor adaptive_max_pool(const Tensor& x, IntList sizes, CallSite where = {});
Tensor adaptive_avg_pool(const Tensor& x, IntList sizes, CallSite where = {});
/// PyTorch's `F.unfold` and `F.fold`, for two spatial dimensions.
Tensor im2col(const Tensor& x, IntList kernel, const WindowOptions& options = {}, CallSite where = {});
Tensor col2im(const Tensor& columns, IntList sizes, IntList kernel, const WindowOptions& options = {},
              CallSite where = {});

enum class Interpolation : std::uint8_t { linear, nearest, cubic };
enum class Border : std::uint8_t { zeros, replicate, reflect };
Tensor interpolate(const Tensor& x, IntList sizes, Interpolation mode = Interpolation::nearest,
                   bool align_corners = false, CallSite where = {});
Tensor grid_sample(const Tensor& x, const Tensor& grid, Interpolation mode = Interpolation::linear,
                   Border border = Border::zeros, bool align_corners = false, CallSite where = {});

// Normalization.
Tensor layer_norm(const Tensor& x, IntList normalized_sizes, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5, CallSite where = {});
Tensor group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5, CallSite where = {});
struct BatchNormOptions {
  bool training = false;  ///< Use the batch's statistics, and update the running ones if they are defined.
  double momentum = 0.1;
  double eps = 1e-5;
};
Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight = {}, const Tensor& bias = {}, const BatchNormOptions& options = {},
                  CallSite where = {});

// Sequences.
struct AttentionOptions {
  Tensor mask;  ///< Added to the scores; or bool, and true where a query may attend.
  bool causal = false;
  std::optional<double> scale;
};
/// On [..., heads, length, width]. The keys' and values' heads may be a divisor of the queries'.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {}, CallSite where = {});

struct LstmWeights {
  Tensor input, hidden, input_bias, hidden_bias;
};
struct LstmResult {
  Tensor output, hidden, cell;
};
/// One layer in one direction, on `x` of [length, batch, features] and states of [batch, width].
LstmResult lstm(const Tensor& x, const Tensor& hidden, const Tensor& cell, const LstmWeights& weights,
                bool reverse = false, CallSite where = {});

// Losses.
enum class Reduction : std::uint8_t { none, mean, sum };
struct ClassLossOptions {
  Tensor weight;  ///< One for each class.
  Reduction reduction = Reduction::mean;
  std::int64_t ignore_index = -100;
};
/// `x` is [classes] or [batch, classes, ...], and `target` has class numbers.
Tensor nll_loss(const Tensor& x, const Tensor& target, const ClassLossOptions& options = {},
                CallSite where = {});
Tensor cross_entropy(const Tensor& x, const Tensor& target, const ClassLossOptions& options = {},
                     CallSite where = {});
Tensor mse_loss(const Tensor& x, const Tensor& target, Reduction reduction = Reduction::mean,
                CallSite where = {});
Tensor smooth_l1_loss(const Tensor& x, const Tensor& target, Reduction reduction = Reduction::mean,
                      double beta = 1, CallSite where = {});
Tensor huber_loss(const Tensor& x, const Tensor& target, Reduction reduction = Reduction::mean,
                  double delta = 1, CallSite where = {});
Tensor binary_cross_entropy(const Tensor& x, const Tensor& target, const Tensor& weight = {},
                            Reduction reduction = Reduction::mean, CallSite where = {});
Tensor binary_cross_entropy_with_logits(const Tensor& x, const Tensor& target, const Tensor& weight = {},
                                        Reduction reduction = Reduction::mean, const Tensor& pos_weight = {},
                                        CallSite where = {});

}  // namespace gradsan
