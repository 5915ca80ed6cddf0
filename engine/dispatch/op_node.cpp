#include "engine/dispatch/op_node.hpp"

#include <cctype>
#include <cstring>

namespace gradsan::detail {
namespace {

using Role = SavedTensor::Role;

/// The bytes that a list or a string points at.
std::string_view payload(const Value& value) {
  const auto bytes = [](auto list) {
    return std::string_view(reinterpret_cast<const char*>(list.data()), list.size() * sizeof list[0]);
  };
  switch (value.kind()) {
    case Value::Kind::ints:
      return bytes(value.ints());
    case Value::Kind::reals:
      return bytes(value.reals());
    case Value::Kind::string:
      return value.string();
    default:
      return {};
  }
}

size_t words_for(std::string_view bytes) { return (bytes.size() + sizeof(int64_t) - 1) / sizeof(int64_t); }

}  // namespace

OpNode::OpNode(const Op& op, Args args) : op_(op) {
  const std::vector<Param>& params = op.parsed().params;
  size_t payload_words = 0;
  for (size_t arg = 0; arg < params.size(); ++arg) {
    if (params[arg].is_tensor || params[arg].is_tensor_list) {
      args_.push_back(next.size());
      for (const Tensor& tensor : args[arg].held_tensors()) add_input(tensor, arg);
    } else {
      // A tensor in another slot is malformed, and must not outlive the call.
      args_.push_back(args[arg].held_tensors().empty() ? args[arg] : Value());
      if (!args[arg].is_number()) payload_words += words_for(payload(args[arg]));
    }
  }
  if (payload_words > 0) {
    numbers_.reserve(numbers_.size() + payload_words);
    for (Value& value : args_) value = keep(value);
  }
  seal();
}

void OpNode::add_input(const Tensor& tensor, size_t arg) {
  Input& input =
      inputs_.push_back({static_cast<std::uint32_t>(numbers_.size()), static_cast<std::uint8_t>(arg)});
  if (next.push_back(tensor.defined() ? edge_of(tensor) : Edge{}).node) args_needing_grad_ |= 1U << arg;
  const TensorImpl* source = tensor.defined() ? &impl(tensor) : nullptr;
  if (source != nullptr) {
    input.rank = source->sizes.size();
    input.dtype = source->dtype;
    numbers_.append(source->sizes);
  }
  if (!op_.parsed().saves_layout) return;
  if (source != nullptr) numbers_.append(source->strides);
  numbers_.push_back(source != nullptr ? source->offset : 0);
}

Value OpNode::keep(const Value& value) {
  const std::string_view bytes = payload(value);
  if (bytes.empty()) return value;
  int64_t* copy = numbers_.end();
  numbers_.resize(numbers_.size() + words_for(bytes));
  std::memcpy(copy, bytes.data(), bytes.size());
  if (value.kind() == Value::Kind::ints) return IntList(copy, value.ints().size());
  if (value.kind() == Value::Kind::reals)
    return List<double>(reinterpret_cast<double*>(copy), value.reals().size());
  return std::string_view(reinterpret_cast<char*>(copy), bytes.size());
}

void OpNode::save_inputs(Args args, bool copy_self) {
  for (const SaveRule& rule : op_.parsed().saves) {
    if (rule.is_result || !is_wanted(rule)) continue;
    size_t edge = args_[rule.index].integer();
    for (const Tensor& tensor : args[rule.index].held_tensors()) {
      if (copy_self && rule.index == 0) {
        save(tensor.clone(), "original_self", Role::as_is, edge);
      } else if (tensor.defined()) {
        save(tensor, rule.name, Role::input, edge);
      }
      ++edge;
    }
  }
}

void OpNode::save_results(TensorList results) {
  for (const SaveRule& rule : op_.parsed().saves) {
    if (rule.is_result && is_wanted(rule) && rule.index < results.size() && results[rule.index].defined()) {
      save(results[rule.index], rule.name, Role::result, rule.index);
    }
  }
}

std::string OpNode::type() const {
  std::string type;
  bool starts_word = true;
  for (const char letter : op_.name().substr(op_.name().find_last_of(':') + 1)) {
    if (letter != '_') type += starts_word ? static_cast<char>(std::toupper(letter)) : letter;
    starts_word = letter == '_';
  }
  return type + "Backward0";
}

void OpNode::run(Tensor* incoming, List<bool> needed, Tensor* outgoing) {
  for (const SavedTensor& entry : saved) check(entry);
  const TensorList gradients(incoming, outputs.size());
  if (std::none_of(gradients.begin(), gradients.end(), [](const Tensor& grad) { return grad.defined(); }))
    return;
  const Backward context(*this, gradients, needed, outgoing);
  if (op_.backward != nullptr) return op_.backward(context);
  if (!incoming[0].defined()) incoming[0] = context.grad(0);
  for (size_t i = 0; i < next.size(); ++i) {
    if (needed[i]) outgoing[i] = op_.derivative(context, incoming[0], inputs_[i].arg);
  }
}

size_t OpNode::edge_index(size_t arg, size_t item) const {
  if (arg >= args_.size()) return next.size();
  const size_t edge = args_[arg].integer() + item;
  return edge < next.size() && inputs_[edge].arg == arg ? edge : next.size();
}

const OpNode::Input& OpNode::input(size_t arg, size_t item) const {
  const size_t edge = edge_index(arg, item);
  require(edge < next.size(), "argument ", arg, " is None");
  return inputs_[edge];
}

const Value& Backward::operator[](size_t arg) const { return node_.args_[arg]; }

Tensor Backward::input(size_t arg, size_t item) const {
  const size_t edge = node_.edge_index(arg, item);
  for (const SavedTensor& entry : node_.saved) {
    if (!entry.is_result && entry.index == edge) return node_.unpack(entry);
  }
  return {};
}

Tensor Backward::result(size_t index) const {
  for (const SavedTensor& entry : node_.saved) {
    if (entry.is_result && entry.index == index) return node_.unpack(entry);
  }
  return {};
}

IntList Backward::sizes(size_t arg, size_t item) const {
  const OpNode::Input& input = node_.input(arg, item);
  return {node_.numbers_.data() + input.first_number, input.rank};
}

Geometry Backward::layout(size_t arg) const {
  require(node_.op_.parsed().saves_layout, "the op does not save its layout");
  const IntList own_sizes = sizes(arg);
  const IntList strides(own_sizes.end(), own_sizes.size());
  return {own_sizes, strides, *strides.end()};
}

DType Backward::dtype(size_t arg, size_t item) const { return node_.input(arg, item).dtype; }

size_t Backward::count(size_t arg) const {
  return std::count_if(node_.inputs_.begin(), node_.inputs_.end(),
                       [&](const auto& input) { return input.arg == arg; });
}

Tensor Backward::grad(size_t index) const {
  return has_grad(index) ? incoming_[index] : zeros(node_.outputs[index].sizes, node_.outputs[index].dtype);
}

bool Backward::needs(size_t arg, size_t item) const {
  const size_t edge = node_.edge_index(arg, item);
  return edge < needed_.size() && needed_[edge];
}

void Backward::set(size_t arg, Tensor gradient, size_t item) const {
  if (needs(arg, item)) outgoing_[node_.edge_index(arg, item)] = std::move(gradient);
}

}  // namespace gradsan::detail
