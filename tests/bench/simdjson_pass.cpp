// The baseline for `gradsan lint`: parses every line of a file with simdjson, and does nothing with it. It
// reads through a buffer that stays in the cache, which is faster than loading the whole file.
#include <simdjson.h>

#include <cstdio>
#include <cstring>
#include <fstream>
#include <vector>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  constexpr std::size_t capacity = 1 << 18;
  std::ifstream file(argv[1], std::ios::binary);
  std::vector<char> buffer(capacity + simdjson::SIMDJSON_PADDING);
  simdjson::dom::parser parser;
  std::size_t count = 0;
  for (std::size_t held = 0; file.read(buffer.data() + held, capacity - held).gcount() > 0;) {
    held += file.gcount();
    const std::size_t whole = std::string_view(buffer.data(), held).rfind('\n') + 1;
    simdjson::dom::document_stream lines;
    if (whole == 0 || parser.parse_many(buffer.data(), whole, capacity).get(lines) != simdjson::SUCCESS)
      return 1;
    for (const auto line : lines) {
      if (line.error() != simdjson::SUCCESS) return 1;
      ++count;
    }
    held -= whole;
    std::memmove(buffer.data(), buffer.data() + whole, held);
  }
  std::printf("%zu\n", count);
}
