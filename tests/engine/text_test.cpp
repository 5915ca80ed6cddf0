// The JSON that the recorder writes.
#include "engine/record/text.hpp"

#include <cmath>

#include "tests/support/catch.hpp"

using namespace gradsan::detail::record;

namespace {

template <class T>
std::string written(const T& value) {
  Text text;
  return std::string((text << value).view());
}

}  // namespace

TEST_CASE("the recorder writes integers of every length") {
  std::int64_t first_wrong = 0;
  const auto check = [&](std::int64_t number) {
    if (written(number) != std::to_string(number)) first_wrong = number;
  };
  for (std::int64_t number = -100; number < 20'000; ++number) check(number);
  for (std::int64_t high = 0; high <= 10'000; ++high) check(high * 10'000 + 9'999 - high % 7);
  for (std::int64_t power = 1; power < INT64_MAX / 10; power *= 10) check(power), check(power - 1);
  check(INT64_MIN);
  CHECK(first_wrong == 0);
}

TEST_CASE("the recorder writes floats and strings as valid JSON") {
  CHECK(written(Real{2}) == "2.0");
  CHECK(written(Real{0.1}) == "0.1");
  CHECK(written(Real{-1e300}) == "-1e+300");
  CHECK(written(Real{-INFINITY}) == "\"-inf\"");
  CHECK(written(Quoted{"a\"\\\n\xC3\xA9"}) == "\"a\\\"\\\\\\u000a\xC3\xA9\"");
  CHECK(written(Quoted{"\xE9 \xED\xA0\x80"}) == R"("\ufffd \ufffd\ufffd\ufffd")");
}
