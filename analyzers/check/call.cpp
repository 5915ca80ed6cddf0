#include "analyzers/check/call.hpp"

#include <algorithm>
#include <cmath>

#include "analyzers/check/op_traits.hpp"
#include "engine/registry.hpp"
#include "gradsan/ops.hpp"

namespace gradsan::check {
namespace {

using Kind = trace::Arg::Kind;

Arg convert_list(const std::vector<trace::Arg>& list, const std::vector<Tensor>& operands) {
  const auto has = [&](Kind kind) { return std::ranges::count(list, kind, &trace::Arg::kind) > 0; };
  const auto each = [&]<class T>(std::vector<T> result, auto convert) -> Arg {
    for (const trace::Arg& item : list) result.push_back(convert(item));
    return result;
  };
  if (has(Kind::tensor) || has(Kind::none)) {
    return each(std::vector<Tensor>(), [&](const trace::Arg& item) {
      return item.kind == Kind::tensor ? operands[item.integer] : Tensor();
    });
  }
  if (has(Kind::real)) return each(std::vector<double>(), [](const trace::Arg& item) { return item.real; });
  return each(std::vector<std::int64_t>(), [](const trace::Arg& item) { return item.integer; });
}

Arg convert(const trace::Arg& arg, const std::vector<Tensor>& operands) {
  switch (arg.kind) {
    case Kind::boolean:
      return arg.integer != 0;
    case Kind::integer:
      return arg.integer;
    case Kind::real:
      return arg.real;
    case Kind::string:
      return arg.text;
    case Kind::dtype:
      return widened(arg.text);
    case Kind::tensor:
      return operands[arg.integer];
    case Kind::list:
      return convert_list(arg.list, operands);
    case Kind::none:
      break;
  }
  return {};
}

// A value that was clamped to 0.1 in float32 equals that bound there, but not in float64.
double as_compared(double bound, double unit) {
  if (unit == 0 || !std::isfinite(bound)) return bound;
  int exponent = 0;
  const double fraction = std::frexp(bound, &exponent);
  return std::ldexp(std::nearbyint(fraction / unit) * unit, exponent);
}

bool is_bound(std::string_view parameter) {
  return parameter.starts_with("min") || parameter.starts_with("max") || parameter == "threshold" ||
         parameter == "lambd" || parameter == "other";
}

std::vector<Tensor> on_engine(const Step& step, const std::vector<Tensor>& operands,
                              const trace::Tables& tables) {
  const trace::Def& def = tables.defs[step.def];
  const std::string_view name = functional_name(def);

  const bool decides = !step.in.empty() && (compares(name) || has_kink(def, step.args));
  std::vector<Arg> args;
  for (std::size_t i = 0; i < std::min(step.args.size(), def.params.size()); ++i) {
    args.push_back(convert(step.args[i], operands));
    if (decides && step.args[i].kind == Kind::real && is_bound(def.params[i])) {
      args.back() = as_compared(step.args[i].real, roundoff(tables.layouts[step.in[0].ref.layout].dtype));
    }
  }
  const OpDef* op = find_op(name);
  if (op == nullptr) throw Unverifiable("the engine lacks it");
  return call_op(*op, def.overload, args);
}

Tensor select_by(const Tensor& x, const Tensor& indices, int trailing, const trace::Arg* dim_argument) {
  if (trailing > 0) {
    return gather(x.flatten(-trailing), -1, indices.flatten(-trailing)).reshape(indices.sizes());
  }
  if (x.dim() == 0 || dim_argument == nullptr) return x.clone();
  const std::int64_t dim = dim_argument->integer;
  return indices.dim() == x.dim() ? gather(x, dim, indices)
                                  : gather(x, dim, indices.unsqueeze(dim)).squeeze(dim);
}

}  // namespace

std::vector<Tensor> call(const Instruction& instruction, const std::vector<Tensor>& operands,
                         const trace::Tables& tables, bool verify) {
  const Step& step = *instruction.step;
  const Tensor& choice = instruction.choice;
  if (!choice.defined() || operands.empty()) return on_engine(step, operands, tables);
  const trace::Def& def = tables.defs[step.def];
  const std::string_view name = functional_name(def);
  if (name == "relu") return {masked_fill(operands[0], choice, 0.0)};
  if (name == "native_dropout") {
    const trace::Arg* p = argument(def, step.args, "p");
    const trace::Arg* train = argument(def, step.args, "train");
    const bool drops =
        p != nullptr && p->real < 1 && (train == nullptr || train->kind == Kind::none || train->integer != 0);
    return {operands[0] * choice * (drops ? 1 / (1 - p->real) : 1.0), choice};
  }
  if (verify) {
    std::vector<Tensor> own = on_engine(step, operands, tables);
    if (own.size() == 2 && own[1].sizes() == choice.sizes() && sum(own[1] != choice).item() == 0) return own;
  }
  return {select_by(operands[0], choice, selects_over(name), argument(def, step.args, "dim")), choice};
}

}  // namespace gradsan::check
