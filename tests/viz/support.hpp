// Snapshots, and a small writer of traces for graphs of a known shape.
#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "tests/support/catch.hpp"

namespace gradsan::viz::test {

inline std::size_t occurrences(std::string_view text, std::string_view part) {
  std::size_t count = 0;
  for (std::size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

inline bool has(std::string_view text, std::string_view part) { return occurrences(text, part) > 0; }

// With GRADSAN_UPDATE_SNAPSHOTS set, the file is rewritten first.
inline void check_snapshot(const std::string& name, const std::string& text) {
  const auto path = std::filesystem::path(GRADSAN_SOURCE_DIR) / "tests/viz/snapshots" / name;
  if (std::getenv("GRADSAN_UPDATE_SNAPSHOTS") != nullptr) std::ofstream(path) << text;
  std::ostringstream stored;
  stored << std::ifstream(path).rdbuf();
  INFO(name);
  CHECK(text == stored.str());
}

// A tensor as a trace writes it. All have one layout.
struct Value {
  int tensor = 0;
  int storage = 0;
  int flags = 0;
  int base = 0;
  int moment = 0;  // of what made it
  int node = 0;

  std::string json() const { return fmt::format("[{},{},1,0,0,{},{}]", tensor, storage, flags, base); }
};

class TraceWriter {
 public:
  TraceWriter() {
    static int files = 0;
    path_ = std::filesystem::temp_directory_path() /
            fmt::format("gradsan-viz-{}-{}.gradtrace", getpid(), ++files);
    out_.open(path_);
    emit(
        R"({"e":"header","version":1,"recorder":"pytorch","framework":"test","program":"model.py","cwd":"/project"})");
    emit(R"({"e":"file","id":1,"path":"model.py"})");
    emit(R"({"e":"layout","id":1,"dtype":"float32","sizes":[4,4],"strides":[4,1]})");
  }
  TraceWriter(const TraceWriter&) = delete;
  TraceWriter& operator=(const TraceWriter&) = delete;
  ~TraceWriter() { std::filesystem::remove(path_); }

  const std::filesystem::path& path() {
    out_.flush();
    return path_;
  }

  void emit(std::string_view line) { out_ << line << '\n'; }

  int module(std::string_view type, std::string_view name, int parent = 0) {
    emit(fmt::format(R"({{"e":"module","id":{},"type":"{}","name":"{}","parent":{}}})", ++modules_, type,
                     name, parent));
    return modules_;
  }

  Value input() { return fresh(0); }

  Value parameter(std::string_view name) {
    const Value value = fresh(3);
    emit(fmt::format(R"({{"e":"name","tensor":{},"name":"{}"}})", value.tensor, name));
    return value;
  }

  // A name that ends in `_` writes its first operand, and `view` and `t` are views of it.
  Value op(const std::string& name, const std::vector<Value>& in, int line, int module = 0,
           bool saves_result = false) {
    const bool view = name == "view" || name == "t";
    int tracked = 0;
    std::string operands;
    for (const Value& value : in) {
      operands += (operands.empty() ? "" : ",") + value.json();
      tracked |= value.flags & 1;
    }
    Value out = name.ends_with('_') ? in[0] : fresh(tracked);
    if (view) out = {out.tensor, in[0].storage, in[0].flags, in[0].base != 0 ? in[0].base : in[0].tensor};
    out.moment = ++moments_;
    emit(fmt::format(
        R"({{"e":"op","id":{},"def":{},"site":{},"in":[{}],"args":[{{"t":0}}],"out":[{}],"module":{}}})",
        out.moment, def(name, view), site(line), operands, out.json(), module));
    if (saves_result) {
      out.node = ++nodes_;
      emit(fmt::format(
          R"({{"e":"node","id":{},"type":"Backward","next":[],"op":{},"saved":[{{"name":"result","t":{}}}]}})",
          out.node, out.moment, out.json()));
    }
    return out;
  }

  Value cut(std::string_view how, const Value& from, int line) {
    const Value to{++tensors_, from.storage, 0, 0, ++moments_};
    emit(fmt::format(R"({{"e":"cut","id":{},"how":"{}","site":{},"from":{},"to":{}}})", to.moment, how,
                     site(line), from.json(), to.json()));
    return to;
  }

  // `changed` is a value whose saved result the pass finds overwritten.
  void backward(const Value& loss, int line, const Value& changed = {}) {
    emit(fmt::format(R"({{"e":"backward","id":{},"site":{},"roots":[{}],"nodes":[]}})", ++passes_, site(line),
                     loss.json()));
    if (changed.node != 0)
      emit(fmt::format(R"({{"e":"run","node":{},"changed":[[0,0,0.5]]}})", changed.node));
    emit(fmt::format(R"({{"e":"backward_end","pass":{}}})", passes_));
  }

 private:
  Value fresh(int flags) {
    ++tensors_;
    return {tensors_, tensors_, flags};
  }

  int site(int line) {
    const auto [found, added] = sites_.try_emplace(line, sites_.size() + 1);
    if (added)
      emit(fmt::format(R"({{"e":"site","id":{0},"file":1,"line":{1},"text":"line {1}"}})", found->second,
                       line));
    return found->second;
  }

  int def(const std::string& name, bool view) {
    const auto [found, added] = defs_.try_emplace(name, defs_.size() + 1);
    if (added) {
      emit(fmt::format(
          R"({{"e":"def","id":{},"name":"{}","overload":"","params":["self"],"writes":[{}],"view":{}}})",
          found->second, name, name.ends_with('_') ? "0" : "", view));
    }
    return found->second;
  }

  std::filesystem::path path_;
  std::ofstream out_;
  std::map<int, int> sites_;
  std::map<std::string, int> defs_;
  int tensors_ = 0;
  int moments_ = 0;
  int modules_ = 0;
  int nodes_ = 0;
  int passes_ = 0;
};

}  // namespace gradsan::viz::test
