// The baseline for `gradsan lint`: parses every line of a file with simdjson, and does nothing with it.
#include <simdjson.h>

#include <cstdio>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  simdjson::dom::parser parser;
  simdjson::dom::document_stream lines;
  if (parser.load_many(argv[1]).get(lines) != simdjson::SUCCESS) return 1;
  std::size_t count = 0;
  for (const auto line : lines) {
    if (line.error() != simdjson::SUCCESS) return 1;
    ++count;
  }
  std::printf("%zu\n", count);
}
