#include "analyzers/trace/reader.hpp"

#include <random>

#include "analyzers/analyze.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/temporary_folder.hpp"

namespace gradsan {
namespace {

const std::string declarations =
    R"({"e":"header","version":1,"recorder":"engine","framework":"test","program":"p.cpp","cwd":"/"}
{"e":"file","id":1,"path":"p.cpp"}
{"e":"site","id":1,"file":1,"line":3,"text":"y = tanh(x);"}
{"e":"site","id":2,"file":1,"line":4,"text":"y.data().tanh_();"}
{"e":"layout","id":1,"dtype":"float32","sizes":[2],"strides":[1]}
{"e":"def","id":1,"name":"tanh","overload":"","params":["self"]}
{"e":"def","id":2,"name":"tanh_","overload":"","params":["self"],"writes":[0]}
)";

const std::string corrupting_run =
    declarations +
    R"({"e":"op","id":1,"def":1,"site":1,"in":[[1,1,1,0,0,3,0]],"args":[{"t":0}],"out":[[2,2,1,0,0,1,0]]}
{"e":"node","id":1,"type":"AccumulateGrad","next":[],"leaf":[1,1,1,0,0,3,0]}
{"e":"node","id":2,"type":"TanhBackward0","next":[[1,0]],"op":1,"out":[2],"saved":[{"name":"result","t":[2,2,1,0,0,1,0]}]}
{"e":"cut","id":2,"how":"data","site":2,"from":[2,2,1,0,0,1,0],"to":[3,2,1,0,0,0,0]}
{"e":"op","id":3,"def":2,"site":2,"in":[[3,2,1,0,0,0,0]],"args":[{"t":0}],"out":[[3,2,1,0,1,0,0]]}
{"e":"backward","id":1,"site":1,"roots":[[2,2,1,0,0,1,0]],"nodes":[[2,0]]}
{"e":"run","node":2,"changed":[[0,0,0.5]]}
{"e":"run","node":1}
{"e":"backward_end","pass":1,"grads":[[1,3]]}
{"e":"dead","nodes":[1,2],"storages":[1,2],"tensors":[3]}
{"e":"end","exit_code":0}
)";

Report lint(const std::string& text) {
  const testing::TemporaryFolder folder;
  return analyze(std::vector{folder.write("t.gradtrace", text)}, {});
}

std::string refusal(const std::string& text) {
  try {
    lint(text);
  } catch (const TraceError& error) {
    return error.what();
  }
  return "accepted";
}

std::string replace_all(std::string text, const std::string& from, const std::string& to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

TEST_CASE("a malformed line is refused with its number and its cause") {
  const std::pair<std::string, std::string> faults[] = {
      {R"({"e":"op","id":1,"def":9,"site":1,"in":[],"args":[],"out":[]})", "def 9 is not declared"},
      {R"({"e":"op","id":1,"def":1,"site":7,"in":[],"args":[1],"out":[]})", "site 7 is not declared"},
      {R"({"e":"op","id":1,"def":1,"site":1,"in":[[1,1,5,0,0,0,0]],"args":[1],"out":[]})", "layout 5 is not"},
      {R"({"e":"op","id":1,"def":1,"site":1,"in":[[1,1,1,-4,0,0,0]],"args":[1],"out":[]})", "seven integers"},
      {R"({"e":"op","id":1,"def":1,"site":1,"in":[],"args":[{"t":0}],"out":[]})", "indexes `in`"},
      {R"({"e":"op","id":1,"def":1,"site":1,"in":[],"args":[],"out":[]})", "1 arguments"},
      {R"({"e":"op","def":1})", "`id` is missing"},
      {R"({"e":"node","id":1,"type":"T","next":[[1,0]]})", "node 1 is not declared"},
      {R"({"e":"run","node":0})", "outside any backward pass"},
      {R"({"e":"backward_end","pass":4})", "is not open"},
      {R"({"e":"function_end","function":4,"out":[]})", "is not open"},
      {R"({"e":"layout","id":2,"dtype":"float32","sizes":[4294967296,4294967296],"strides":[1,1]})",
       "overflows"},
      {R"({"e":"layout","id":2,"dtype":"float32","sizes":[2,2],"strides":[1]})", "as many sizes as strides"},
      {R"({"e":"layout","id":1,"dtype":"float32","sizes":[],"strides":[]})", "declared twice"},
      {R"({"e":"site","id":99999999999,"file":1,"line":1,"text":""})", "out of range"},
      {R"({"e":"write","id":1,"how":"numpy","site":1,"storage":1,"ranges":[[8,4]]})", "does not end before"},
      {R"({"e":"header","version":1})", "a second header"},
      {R"({"e":"dead",)", "not valid JSON"},
      {"[1,2]", "not a JSON object"},
      {"{\"e\":\"gap\",\"what\":\"\xff\"}", "not UTF-8"},
      {R"({"e":"x","y":)" + std::string(40, '[') + "1" + std::string(40, ']') + "}", "nests deeper"},
  };
  for (const auto& [line, cause] : faults) {
    const std::string message = refusal(declarations + line + "\n");
    CAPTURE(line, message);
    CHECK(message.find("t.gradtrace:8: ") != std::string::npos);
    CHECK(message.find(cause) != std::string::npos);
  }
}

TEST_CASE("a file that is no trace, or a newer one, is refused") {
  CHECK(refusal("").find("the file is empty") != std::string::npos);
  CHECK(refusal("import torch\n").find("not a gradsan trace") != std::string::npos);
  CHECK(refusal(R"({"e":"header","version":2})").find("install a newer gradsan") != std::string::npos);
}

TEST_CASE("the end of a pass also ends those inside it") {
  const std::string start = R"({"e":"backward","site":1,"roots":[],"nodes":[],"id":)";
  const std::string trace =
      declarations + start + "1}\n" + start + "2}\n" + R"({"e":"backward_end","pass":1})" + "\n";
  CHECK(refusal(trace) == "accepted");
  CHECK_THAT(refusal(trace + R"({"e":"run","node":0})" + "\n"),
             Catch::Matchers::EndsWith("outside any backward pass"));
}

TEST_CASE("line ends, a byte-order mark, blank lines and unknown events change no finding") {
  const std::string variants[] = {corrupting_run,
                                  replace_all(corrupting_run, "\n", "\r\n"),
                                  "\xEF\xBB\xBF" + corrupting_run,
                                  replace_all(corrupting_run, "\n", "\n \n\n"),
                                  corrupting_run.substr(0, corrupting_run.size() - 1),
                                  replace_all(corrupting_run, "}\n", ",\"later\":[1]}\n{\"e\":\"later\"}\n")};
  for (const std::string& variant : variants) {
    const Report report = lint(variant);
    REQUIRE(report.findings.size() == 1);
    CHECK(report.findings[0].rule == "saved-tensor-corrupted");
    CHECK(report.findings[0].where.line == 4);
    CHECK(report.coverage.complete);
    CHECK(report.coverage.unchecked.size() == (variant.find("later") == std::string::npos ? 0 : 1));
  }
}

TEST_CASE("a trace cut at any byte keeps what came before and says that it is incomplete") {
  const std::size_t found_from = corrupting_run.find(R"({"e":"dead")");
  for (std::size_t size = corrupting_run.find('\n'); size + 1 < corrupting_run.size(); ++size) {
    const Report report = lint(corrupting_run.substr(0, size));
    CAPTURE(size);
    CHECK_FALSE(report.coverage.complete);
    if (size >= found_from) CHECK(report.findings.at(0).rule == "saved-tensor-corrupted");
  }
}

TEST_CASE("a trace with wrong numbers is analysed or refused, and nothing else") {
  std::mt19937 random(1);
  int refused = 0;
  constexpr int tries = 500;
  for (int i = 0; i < tries; ++i) {
    std::string text = corrupting_run;
    for (int change = 0; change < 2; ++change) {
      const std::size_t at = text.find_first_of("0123", random() % (text.size() - 4));
      text[at] = "0123"[random() % 4];
    }
    refused += refusal(text) == "accepted" ? 0 : 1;
  }
  CHECK(refused > 0);
  CHECK(refused < tries);
}

TEST_CASE("the traces of several ranks give each finding once, with its ranks") {
  const testing::TemporaryFolder folder;
  std::vector<std::filesystem::path> traces;
  for (const std::string rank : {"0", "1", "2"}) {
    std::string text =
        replace_all(corrupting_run, R"("cwd":"/")", R"("cwd":"/","world_size":3,"rank":)" + rank);
    if (rank == "0") text = replace_all(text, "[0,0,0.5]", "[0,0,0]");
    traces.push_back(folder.write(rank + ".gradtrace", text));
  }
  const Report report = analyze(traces, {});
  REQUIRE(report.findings.at(0).rule == "saved-tensor-corrupted");
  CHECK(report.findings[0].ranks == std::vector{1, 2});
  CHECK(report.findings[0].count == 2);
  CHECK(report.findings[0].trace == 1);
  CHECK(report.coverage.backward_passes == 3);
  REQUIRE(report.data_uses.size() == 1);
  CHECK(report.data_uses[0].status == DataUse::Status::harmful);

  traces.push_back(folder.write("bad.gradtrace", "nonsense\n"));
  CHECK_THROWS_AS(analyze(traces, {}), TraceError);
}

}  // namespace
}  // namespace gradsan
