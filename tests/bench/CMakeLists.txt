# The C++ programs that the bench_*.py scripts drive.
add_custom_target(benchmarks)
file(GLOB sources CONFIGURE_DEPENDS engine_*.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE gradsan::engine)
  add_dependencies(benchmarks ${name})
endforeach()
