#include "engine/kernels/vector_math.hpp"

#include <dlfcn.h>

#include <array>
#include <cmath>
#include <cstring>
#include <string>

namespace gradsan::detail {
namespace {

struct Function {
  const char* name;
  double (*scalar)(double);
};

constexpr Function functions[] = {{"exp", std::exp},     {"expm1", std::expm1}, {"log", std::log},
                                  {"log1p", std::log1p}, {"sin", std::sin},     {"cos", std::cos},
                                  {"tanh", std::tanh},   {"erf", std::erf},     {"erfc", std::erfc}};

#if defined(__x86_64__) && defined(__gnu_linux__)

using Four = double __attribute__((vector_size(32)));

/// Looked up at run time, because which functions libmvec has depends on the version of glibc.
std::array<void*, std::size(functions)> find_vector_versions() {
  std::array<void*, std::size(functions)> found{};
  void* library = __builtin_cpu_supports("avx2") ? dlopen("libmvec.so.1", RTLD_NOW | RTLD_LOCAL) : nullptr;
  for (std::size_t i = 0; library != nullptr && i < found.size(); ++i) {
    found[i] = dlsym(library, (std::string("_ZGVdN4v_") + functions[i].name).c_str());
  }
  return found;
}

/// The tail goes through the same function, so that a result does not depend on its position.
[[gnu::target("avx2")]] void evaluate_by_fours(void* symbol, const double* in, double* out,
                                               std::int64_t count) {
  const auto function = reinterpret_cast<Four (*)(Four)>(symbol);
  std::int64_t i = 0;
  for (Four values; i + 4 <= count; i += 4) {
    std::memcpy(&values, in + i, sizeof values);
    values = function(values);
    std::memcpy(out + i, &values, sizeof values);
  }
  if (i == count) return;
  const std::int64_t last = count - 1;
  const Four values = function(Four{in[i], in[i < last ? i + 1 : i], in[last], in[last]});
  for (int lane = 0; i + lane < count; ++lane) out[i + lane] = values[lane];
}

#endif

}  // namespace

void evaluate(Transcendental function, const double* in, double* out, std::int64_t count) {
  const auto index = static_cast<std::size_t>(function);
#if defined(__x86_64__) && defined(__gnu_linux__)
  static const auto vector_versions = find_vector_versions();
  if (vector_versions[index] != nullptr) return evaluate_by_fours(vector_versions[index], in, out, count);
#endif
  for (std::int64_t i = 0; i < count; ++i) out[i] = functions[index].scalar(in[i]);
}

}  // namespace gradsan::detail
