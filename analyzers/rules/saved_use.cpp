#include "analyzers/rules/saved_use.hpp"

#include <algorithm>

namespace gradsan::rules {
namespace {

constexpr int never = -1;

// The saved tensor `name` of the nodes whose type starts with `type` matters only to the gradient of one
// input.
struct Use {
  std::string_view type;
  std::string_view name;
  int input;
};

constexpr Use uses[] = {
    {"MulBackward", "self", 1},
    {"MulBackward", "other", 0},
    {"DivBackward", "self", 1},
    {"MmBackward", "self", 1},
    {"MmBackward", "mat2", 0},
    {"BmmBackward", "self", 1},
    {"BmmBackward", "mat2", 0},
    {"MvBackward", "self", 1},
    {"MvBackward", "vec", 0},
    {"DotBackward", "self", 1},
    {"DotBackward", "tensor", 0},
    {"AddmmBackward", "mat1", 2},
    {"AddmmBackward", "mat2", 1},
    {"ConvolutionBackward0", "input", 1},
    {"ConvolutionBackward0", "weight", 0},
    {"NativeLayerNormBackward0", "weight", 0},
    {"NativeLayerNormBackward0", "bias", never},
    {"NativeGroupNormBackward0", "weight", 0},
    {"GatherBackward", "self", never},
    {"TakeBackward", "self", never},
    {"MaskedSelectBackward", "self", never},
    {"NllLoss", "self", never},
    {"MaxPool", "self", never},
    {"AvgPool", "self", never},
    {"AdaptiveAvgPool", "self", never},
    {"AdaptiveMaxPool", "self", never},
    {"FractionalMaxPool", "self", never},
    {"ReflectionPad", "self", never},
    {"ReplicationPad", "self", never},
    {"RepeatBackward", "self", never},
    {"CumsumBackward", "self", never},
    {"MeanBackward", "self", never},
    {"IndexAddBackward", "source", never},
    {"IndexCopyBackward", "source", never},
    {"IndexPutBackward", "values", never},
};

}  // namespace

bool reads_values(const state::NodeState& node, const state::Save& save,
                  const std::function<bool(std::size_t)>& wanted) {
  if (node.origin.def == 0 || save.via == trace::Saved::Via::checkpoint) return true;
  const std::string& name = *save.name;
  if (node.type->find("BatchNorm") != std::string::npos) {
    if (name.starts_with("running_")) return !node.training;
    if (name == "input") return node.training || wanted(1);
    return name != "weight" || wanted(0);
  }
  const auto* use = std::ranges::find_if(
      uses, [&](const Use& entry) { return entry.name == name && node.type->starts_with(entry.type); });
  return use == std::end(uses) || (use->input != never && wanted(static_cast<std::size_t>(use->input)));
}

}  // namespace gradsan::rules
