option(GRADSAN_FUZZ "Link the libFuzzer target, which needs clang; `./dev fuzz` sets it" OFF)

if(GRADSAN_FUZZ)
  add_executable(fuzz_trace fuzz_trace.cpp)
  target_link_options(fuzz_trace PRIVATE -fsanitize=fuzzer)
else()
  # Compiled all the same, so that it keeps up with the code that it calls.
  add_library(fuzz_trace OBJECT fuzz_trace.cpp)
endif()
target_link_libraries(fuzz_trace PRIVATE gradsan_viz)
