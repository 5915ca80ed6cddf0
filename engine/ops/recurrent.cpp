// Recurrent layers and packed sequences. PyTorch writes all but the LSTM in simpler ops itself.
#include "engine/ops/compose.hpp"
#include "gradsan/nn.hpp"

namespace gradsan {
using namespace detail;
namespace {

LstmResult run_lstm(const Tensor& x, Tensor hidden, Tensor cell, const LstmWeights& weights, bool reverse) {
  const int64_t length = with_rank(x, 3, "the input").size(0),
                width = with_rank(weights.hidden, 2, "the hidden weight").size(1);
  require(x.numel() > 0 && width > 0, "the input of sizes ", x.sizes(), " or the state is empty");
  with_sizes(weights.input, {checked_mul(4, width), x.size(2)}, "the input weight");
  with_sizes(hidden, {x.size(1), width}, "the hidden state");
  with_sizes(cell, hidden.sizes(), "the cell state");
  Tensors steps = linear(x, weights.input, weights.input_bias).unbind();
  for (int64_t i = 0; i < length; ++i) {
    Tensor& step = steps[reverse ? length - 1 - i : i];
    const Tensors gates = (step + linear(hidden, weights.hidden, weights.hidden_bias)).split(width, 1);
    cell = sigmoid(gates[1]) * cell + sigmoid(gates[0]) * tanh(gates[2]);
    hidden = sigmoid(gates[3]) * tanh(cell);
    step = hidden;
  }
  return {stack(steps), hidden, cell};
}

// The input is always [length, batch, features], and the last result is oneDNN's private workspace.
const Op rnn_layer_op({
    .schema = "mkldnn_rnn_layer(Tensor input, Tensor weight0, Tensor weight1, Tensor weight2, Tensor "
              "weight3, Tensor hx_, "
              "Tensor cx_, bool reverse, int[] batch_sizes, int mode, int hidden_size, int num_layers, bool "
              "has_biases, ...)",
    .composite =
        [](Args a) {
          constexpr int64_t lstm_mode = 2;
          require(a[9].integer() == lstm_mode && a[8].ints().empty(),
                  "only an LSTM over unpacked sequences is known");
          LstmWeights weights{a[1].tensor(), a[2].tensor()};
          if (a[12].flag()) weights = {a[1].tensor(), a[2].tensor(), a[3].tensor(), a[4].tensor()};
          const LstmResult result =
              run_lstm(a[0].tensor(), a[5].tensor(), a[6].tensor(), weights, a[7].flag());
          return Tensors{result.output, result.hidden, result.cell, empty({0}, DType::int64)};
        },
    .samples = "f(3,1,2) f(8,2) f(8,2) f(8) f(8) f(1,2) f(1,2) False [] 2 2 1 True False False True;"
               "f(2,2,2) f(4,2) f(4,1) c(4,2) c(4,1) f(2,1) f(2,1) True [] 2 1 1 False True True True",
});

const Op pack_op({
    .schema = "_pack_padded_sequence(Tensor input, Tensor lengths, bool batch_first)",
    .composite =
        [](Args a) {
          const Tensor x = a[2].flag() ? a[0].tensor().transpose(0, 1) : a[0].tensor();
          const Tensor& lengths =
              index_tensor(with_sizes(a[1].tensor(), {x.size(1)}, "the lengths"), "the lengths");
          const auto longest = max(lengths).item<int64_t>();
          require(longest <= x.size(0) &&
                      all((lengths > 0) & (lengths == cummin(lengths, 0).values)).item<bool>(),
                  "the lengths must be positive, sorted from the longest, and at most ", x.size(0));
          const Tensor running = arange(longest).unsqueeze(1) < lengths;
          return Tensors{index_select(x.flatten(0, 1), 0, nonzero(running.flatten()).squeeze(1)),
                         sum(running, {1})};
        },
    .samples = "f(4,3,2) t[3,3,1] False; f(2,3) t[3,2] True",
});

}  // namespace

LstmResult lstm(const Tensor& x, const Tensor& hidden, const Tensor& cell, const LstmWeights& weights,
                bool reverse, CallSite where) {
  const Entry entry("lstm", where);
  return run_lstm(x, hidden, cell, weights, reverse);
}

}  // namespace gradsan
