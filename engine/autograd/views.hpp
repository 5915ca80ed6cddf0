// The history of views, and of tensors that are written in place.
#pragma once

#include "engine/autograd/node.hpp"

namespace gradsan::detail {

/// Makes `view` an autograd view of `source`, or of the base of `source`.
void mark_view(const Tensor& view, const Tensor& source, ViewOrigin origin);

/// After a write to its base or to a sibling: derives the view's history from the base's again.
void refresh_view(const Tensor& view);

/// Throws Error where PyTorch refuses the write. `tracked` says that autograd would have to record it.
void check_writable(const Tensor& x, bool tracked);

/// Makes `node` the history of `x`, which it wrote. For a view, the base's history gets a node that puts the
/// view's elements in place, and the view's own history follows from that.
void rebase(const Tensor& x, Node& node);

}  // namespace gradsan::detail
