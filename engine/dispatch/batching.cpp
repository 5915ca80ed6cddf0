#include "engine/dispatch/batching.hpp"

#include "engine/dispatch/schema.hpp"
#include "engine/kernels/promotion.hpp"

namespace gradsan::detail {
namespace {

Tensor expand_to_batch(const Tensor& x, int64_t batch) {
  Shape sizes(x.sizes());
  sizes.insert(0, batch);
  return x.expand(sizes);
}

Level level_of(Values args) {
  Level level;
  for (const Value& arg : args) level.include(arg.held_tensors());
  return level;
}

/// Owns the tensors and lists that rewritten arguments point at.
class Rewritten {
 public:
  Value hold(const Tensor& tensor) { return tensors_.emplace_back(1, tensor)[0]; }
  Value hold(std::vector<Tensor> tensors) { return tensors_.emplace_back(std::move(tensors)); }
  Value hold(std::vector<int64_t> ints) { return ints_.emplace_back(std::move(ints)); }

  /// `arg` with `change` applied to each of its tensors.
  template <class Change>
  Value each(const Value& arg, const Change& change) {
    std::vector<Tensor> changed;
    for (const Tensor& tensor : arg.held_tensors())
      changed.push_back(tensor.defined() ? change(tensor) : tensor);
    if (changed.empty()) return arg;
    return arg.is_tensor() ? hold(changed[0]) : hold(std::move(changed));
  }

 private:
  std::vector<std::vector<Tensor>> tensors_;
  std::vector<std::vector<int64_t>> ints_;
};

BatchedCall unwrap(const Op& op, Values args, Level level, Rewritten& rewritten) {
  BatchedCall call{.op = op, .batch = level.batch};
  for (const Value& arg : args) {
    const bool mapped = call.mapped.push_back(level_of({arg}).id == level.id);
    const auto whole = [&](const Tensor& x) { return with_batch(x, level.id, level.batch); };
    call.args.push_back(mapped ? rewritten.each(arg, whole) : arg);
  }
  return call;
}

bool names_dims(std::string_view name) {
  return name == "dim" || name == "dims" || name == "dim0" || name == "dim1" || name == "dim2" ||
         name == "dimension";
}

/// A sample that is 0-d has a weaker say in the result's type than the batch of them would.
Tensor with_inner_promotion(const Tensor& whole, const BatchedCall& call) {
  if (whole.dim() != 1 || whole.dtype() != DType::float64) return whole;
  bool meets_float32 = false;
  for (size_t i = 0; i < call.args.size(); ++i) {
    if (!call.args[i].is_tensor() || call.inner_rank(i) == 0) continue;
    if (call.args[i].tensor().dtype() == DType::float64) return whole;
    meets_float32 = meets_float32 || call.args[i].tensor().dtype() == DType::float32;
  }
  return meets_float32 ? whole.to(DType::float32) : whole;
}

}  // namespace

void Level::include(TensorList tensors) {
  for (const Tensor& tensor : tensors) {
    if (!tensor.defined() || impl(tensor).level <= id) continue;
    id = impl(tensor).level;
    batch = impl(tensor).unbatched.sizes()[0];
  }
}

Tensor batched(const Tensor& whole, std::uint64_t level) {
  const TensorImpl& source = impl(whole);
  Tensor result = TensorImpl::create();
  TensorImpl& sample = impl(result);
  const size_t rank = source.sizes.size() - 1;
  sample.dtype = source.dtype;
  sample.set_layout({source.sizes.data() + 1, rank}, {source.strides.data() + 1, rank}, source.offset);
  sample.end_byte = 0;  // Bounds are checked once it is unwrapped.
  sample.storage = source.storage;
  sample.version = source.version;
  sample.unbatched = whole;
  sample.level = level;
  return result;
}

Tensor with_batch(const Tensor& x, std::uint64_t level, int64_t batch) {
  return impl(x).level == level ? impl(x).unbatched : expand_to_batch(x, batch);
}

std::vector<Tensor> sample_of(TensorList tensors, std::uint64_t level, int64_t sample) {
  std::vector<Tensor> result;
  for (const Tensor& x : tensors) {
    result.push_back(x.defined() && impl(x).level == level ? impl(x).unbatched.select(0, sample) : x);
  }
  return result;
}

std::vector<Tensor> stack_samples(int64_t batch, const std::function<std::vector<Tensor>(int64_t)>& compute) {
  require(batch > 0, "under vmap this op runs once for each sample, so the batch cannot be empty");
  std::vector<std::vector<Tensor>> columns;
  for (int64_t sample = 0; sample < batch; ++sample) {
    const std::vector<Tensor> row = compute(sample);
    if (sample == 0) columns.resize(row.size());
    require(row.size() == columns.size(), "under vmap every sample must give the same number of results");
    for (size_t i = 0; i < row.size(); ++i) columns[i].push_back(row[i]);
  }
  std::vector<Tensor> results;
  results.reserve(columns.size());
  for (const auto& column : columns) results.push_back(column[0].defined() ? stack(column) : Tensor());
  return results;
}

Tensor BatchedCall::with_batch(size_t arg) const {
  return mapped[arg] ? args[arg].tensor() : expand_to_batch(args[arg].tensor(), batch);
}

std::vector<Tensor> batch_by_loop(BatchedCall& call) {
  return stack_samples(call.batch, [&](int64_t sample) {
    Rewritten rewritten;
    Small<Value, 8> args = call.args;
    for (size_t i = 0; i < args.size(); ++i) {
      if (call.mapped[i])
        args[i] = rewritten.each(args[i], [&](const Tensor& x) { return x.select(0, sample); });
    }
    return call.op.all(args);
  });
}

std::vector<Tensor> batch_elementwise(BatchedCall& call) {
  // Broadcasting the samples' sizes first makes an error speak of those.
  Shape inner;
  for (size_t i = 0; i < call.args.size(); ++i) {
    if (!call.args[i].is_tensor()) continue;
    const size_t rank = call.inner_rank(i);
    inner = broadcast_sizes(inner, {call.args[i].tensor().sizes().end() - rank, rank});
  }
  Rewritten rewritten;
  Small<Value, 8> args = call.args;
  for (size_t i = 0; i < args.size(); ++i) {
    if (!args[i].is_tensor() || (!call.mapped[i] && (i > 0 || is_number(args[i].tensor())))) continue;
    Tensor whole = with_inner_promotion(call.with_batch(i), call);
    while (whole.dim() <= static_cast<int64_t>(inner.size())) whole = whole.unsqueeze(1);
    args[i] = rewritten.hold(whole);
  }
  return call.op.all(args);
}

std::vector<Tensor> batch_along_dims(BatchedCall& call) {
  const int64_t rank = call.args[0].held_tensors()[0].dim() - (call.mapped[0] ? 1 : 0);
  if (rank == 0) return batch_by_loop(call);
  Rewritten rewritten;
  Small<Value, 8> args = call.args;
  for (size_t i = 0; i < args.size(); ++i) {
    if (names_dims(call.op.parsed().params[i].name)) {
      // Without dimensions an op takes all of them, or flattens; only the op knows which.
      if (args[i].ints().empty()) return batch_by_loop(call);
      std::vector<int64_t> dims = args[i].ints().vec();
      for (int64_t& dim : dims) dim = wrap_dim(dim, rank) + 1;
      args[i] = args[i].is_number() ? Value(dims[0]) : rewritten.hold(std::move(dims));
    } else if (!call.mapped[i]) {
      args[i] = rewritten.each(
          args[i], [&](const Tensor& x) { return is_number(x) ? x : expand_to_batch(x, call.batch); });
    }
  }
  return call.op.all(args);
}

std::vector<Tensor> call_batched(const Op& op, Values args) {
  const Level level = level_of(args);
  Rewritten rewritten;
  BatchedCall call = unwrap(op, args, level, rewritten);
  std::vector<Tensor> results = op.batching(call);
  for (Tensor& result : results) {
    if (result.defined()) result = batched(result, level.id);
  }
  return results;
}

void write_batched(const Op& op, Values args) {
  const Level level = level_of(args);
  const Tensor& self = args[0].tensor();
  require(impl(self).level == level.id, "under vmap the samples cannot all write to one tensor that is not ",
          "mapped; use the op that returns a new tensor");
  // The op may save its first argument, which is about to be overwritten.
  const Tensor original = op.parsed().saves.empty() ? self : self.clone();
  Small<Value, 8> copied(args);
  copied[0] = original;
  const Tensor result = op(copied);
  require(result.sizes() == self.sizes() && kind_of(result.dtype()) <= kind_of(self.dtype()), "the result ",
          result, " does not fit the written tensor ", self);
  impl(self).unbatched.copy_(impl(result).unbatched);
}

}  // namespace gradsan::detail
