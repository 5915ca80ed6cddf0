#include "analyzers/state/op_traits.hpp"

#include <algorithm>
#include <initializer_list>

namespace gradsan::state {

OpTraits traits_of(const trace::Def& def) {
  std::string_view name = def.name;
  const bool listwise = name.starts_with("_foreach_") || name.starts_with("_fused_") ||
                        name.starts_with("_amp_") || name.starts_with("c10d::");
  if (name.starts_with("_foreach_")) name.remove_prefix(9);
  const bool in_place = name.ends_with('_');
  if (in_place) name.remove_suffix(1);
  const auto among = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  };
  const bool writes_out = !in_place && def.writes.size() == 1 && def.params[def.writes[0]] == "out";

  OpTraits traits{.known = true, .view = def.view, .listwise = listwise};
  traits.shape_only = name.ends_with("_like") || name.starts_with("new_") || name.starts_with("sym_") ||
                      among({"is_same_size", "is_set_to", "is_pinned", "record_stream"});
  // Attention and recurrent kernels are tagged as random for their dropout, and pass gradients on.
  traits.random = among({"bernoulli", "multinomial", "poisson", "normal", "uniform", "random", "exponential",
                         "geometric", "cauchy", "log_normal", "binomial"});
  traits.resizes = among({"resize", "resize_as", "set"});
  traits.metadata = in_place && (traits.resizes || among({"squeeze", "unsqueeze", "transpose", "t",
                                                          "swapaxes", "swapdims", "as_strided", "detach"}));
  traits.fills = writes_out || (in_place && (traits.random || among({"copy", "fill", "zero"})));
  traits.scatters = name.starts_with("scatter") ||
                    among({"index_put", "_index_put_impl", "index_copy", "index_fill", "index_add", "put",
                           "index_reduce", "masked_fill", "masked_scatter", "embedding_renorm"});
  traits.gathers = among({"index", "index_select", "gather", "take", "embedding", "masked_select", "where"});
  traits.rounds = among({"round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "floor_divide"});
  traits.idempotent =
      traits.rounds || among({"fill", "zero", "relu", "abs", "clamp", "clamp_min", "clamp_max", "hardtanh",
                              "nan_to_num", "masked_fill", "index_fill"});
  traits.norm = among({"norm", "linalg_vector_norm"});
  traits.mixes = among({"mm", "bmm", "mv", "addmm", "baddbmm", "addmv", "addbmm"});
  return traits;
}

const trace::Arg* argument(const trace::Op& op, const trace::Def& def, std::string_view name) {
  const auto found = std::ranges::find(def.params, name);
  return found == def.params.end() ? nullptr : &op.args[static_cast<std::size_t>(found - def.params.begin())];
}

}  // namespace gradsan::state
