#include "analyzers/rules/rule.hpp"

namespace gradsan::rules {
namespace {

class LeafMutation : public Check {
 public:
  using Check::Check;

  void on(const trace::Error& error) {
    if (error.kind != "leaf_write") return;
    Finding& finding = report(error, error.site, error.lib);
    if (!finding.message.empty()) return;
    const TensorRef target = error.tensors.empty() ? TensorRef{} : error.tensors[0];
    const Leaf* leaf = live.leaves.find(target.root());
    std::string what = "a leaf that requires grad";
    if (leaf != nullptr) {
      finding.parameters = {name_of(*leaf)};
      if (!tables.name(leaf->id).empty()) what = fmt::format("`{}`, {}", name_of(*leaf), what);
      relate(finding, leaf->made_site, "the leaf is made here");
    }
    finding.message = fmt::format("an in-place write, with grad mode on, to {}{}",
                                  target.base != 0 ? "a view of " : "", what);
    finding.label = "writes to the leaf's own memory";
    const state::View* view = live.views.find(target.tensor);
    if (view != nullptr && target.base != 0 && !same_line(view->origin.site, error.site)) {
      relate(finding, view->origin.site,
             fmt::format("{} makes a view here, not a copy", op_of(view->origin)));
    }
    finding.details.emplace_back(
        "Autograd computes the gradient at a leaf's value, so it raises rather than let that value go.");
    if (target.base == 0) {
      finding.details.emplace_back(
          "`.to()`, `.float()` and `.contiguous()` return the leaf itself when they have nothing to do.");
    }
    finding.help =
        "to compute with it, make a new tensor (`x = x + y`, or `x = x.clone()` first); to initialise or "
        "update "
        "it, write under `with torch.no_grad():`";
  }
};

}  // namespace

extern const Rule leaf_mutation{
    {.id = "leaf-mutation",
     .severity = Severity::error,
     .summary = "A leaf that requires grad, or a view of one, is written in place with grad mode on.",
     .help = R"(Autograd computes gradients at the values of its leaves, so it refuses to record a write that
replaces them. The target is often a leaf by surprise: slices, `view` and `reshape` share its memory, and `.to()`,
`.float()` and `.contiguous()` return the same tensor when they have nothing to do.

To compute with the tensor, make a new one or clone it first. To initialise or update it, write under
`torch.no_grad()`.)",
     .wrong = R"(import torch

x = torch.randn(5, requires_grad=True)
x[x < 0] = 0.1
x.sum().backward()
)",
     .right = R"(import torch

x = torch.randn(5, requires_grad=True)
y = x.clone()
y[x < 0] = 0.1
y.sum().backward()
)"},
    start<LeafMutation>};

}  // namespace gradsan::rules
