# The C++ programs that the bench_*.py scripts drive.
add_custom_target(benchmarks)
file(GLOB sources CONFIGURE_DEPENDS engine_*.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE gradsan::engine)
  add_dependencies(benchmarks ${name})
endforeach()

find_package(simdjson REQUIRED)
add_executable(simdjson_pass EXCLUDE_FROM_ALL simdjson_pass.cpp)
target_link_libraries(simdjson_pass PRIVATE simdjson::simdjson)
add_dependencies(benchmarks simdjson_pass)
