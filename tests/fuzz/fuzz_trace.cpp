// A libFuzzer target for all that reads a trace: the reader, the rules, the replay, reports and the graph.
// An input is a trace, a NUL byte and the values file. Any outcome but a report or a TraceError is a bug.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "analyzers/analyze.hpp"
#include "viz/graph.hpp"
#include "viz/render.hpp"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace {

namespace fs = std::filesystem;

class Scratch {
 public:
  Scratch() : folder_(fs::temp_directory_path() / "gradsan-fuzz-XXXXXX") {
    if (mkdtemp(folder_.data()) == nullptr) std::abort();
  }
  ~Scratch() { fs::remove_all(folder_); }

  fs::path write(const char* name, std::string_view bytes) const {
    fs::path path = fs::path(folder_) / name;
    std::ofstream(path, std::ios::binary) << bytes;
    return path;
  }

 private:
  std::string folder_;
};

struct Span {
  std::size_t begin = 0;
  std::size_t size = 0;
};

// Changing bytes at random almost never leaves valid JSON, so most changes are to whole tokens and lines.
class Mutator {
 public:
  Mutator(std::string trace, unsigned seed) : trace_(std::move(trace)), random_(seed) {}

  std::string mutate() {
    const std::size_t kind = below(10);
    if (kind < 6) {
      replace(pick("-0123456789", ",:["), new_number());
    } else if (kind < 7) {
      constexpr const char* letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
      replace(pick(letters, "\":"), text(pick(letters, "\":")));
    } else if (kind < 8) {
      replace(line(), "");
    } else {
      const Span source = line();
      const std::string copy = text(source);
      if (kind == 9) replace(source, "");
      replace({line().begin, 0}, copy);
    }
    return trace_;
  }

 private:
  std::size_t below(std::size_t limit) { return limit == 0 ? 0 : random_() % limit; }
  std::string text(Span span) const { return trace_.substr(span.begin, span.size); }
  void replace(Span span, const std::string& with) { trace_.replace(span.begin, span.size, with); }

  // The next run of `letters` that follows one of `after`, from a random place on.
  Span pick(const char* letters, std::string_view after) {
    for (std::size_t at = below(trace_.size());
         (at = trace_.find_first_of(letters, at + 1)) != std::string::npos;) {
      if (after.find(trace_[at - 1]) == std::string_view::npos) continue;
      return {at, std::min(trace_.find_first_not_of(letters, at), trace_.size()) - at};
    }
    return {};
  }

  Span line() {
    const std::size_t begin = trace_.rfind('\n', below(trace_.size())) + 1;  // npos + 1 is the first line
    return {begin, std::min(trace_.find('\n', begin), trace_.size()) - begin + 1};
  }

  std::string new_number() {
    constexpr const char* extremes[] = {"-1",
                                        "-2",
                                        "65",
                                        "65536",
                                        "2147483648",
                                        "4294967296",
                                        "281474976710655",
                                        "9223372036854775807",
                                        "-9223372036854775808",
                                        "18446744073709551615",
                                        "1e308",
                                        "0.5",
                                        "null",
                                        "[]"};
    const std::size_t kind = below(4);
    if (kind == 0) return extremes[below(std::size(extremes))];
    return kind == 1 ? text(pick("0123456789", ",:[")) : std::to_string(below(kind == 2 ? 4 : 32));
  }

  std::string trace_;
  std::mt19937 random_;
};

}  // namespace

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size,
                                               unsigned seed) {
  if (seed % 8 == 0) return LLVMFuzzerMutate(data, size, max_size);
  std::uint8_t* const divide = std::find(data, data + size, 0);
  const std::string changed = Mutator({data, divide}, seed).mutate() + std::string(divide, data + size);
  if (changed.size() > max_size) return size;
  std::ranges::copy(changed, data);
  return changed.size();
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace gradsan;
  static const Scratch scratch;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::size_t divide = std::min(input.find('\0'), size);
  const std::vector<fs::path> traces = {scratch.write("input.gradtrace", input.substr(0, divide))};
  scratch.write("input.gradtrace.values", input.substr(std::min(divide + 1, size)));
  try {
    const Report report =
        analyze(traces, {.check_gradients = true, .replay_memory = std::uint64_t{64} << 20});
    for (const viz::Format format : {viz::Format::text, viz::Format::json, viz::Format::junit}) {
      viz::render(report, format, {.show_notes = true, .audit_data = true});
    }
    viz::graph_dot(traces.front(), report, {});
  } catch (const TraceError&) {
    return 0;
  } catch (const viz::GraphError&) {
    return 0;
  }
  return 0;
}
