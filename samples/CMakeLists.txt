# One program for each file, in the build folder's bin/.
add_custom_target(samples)
file(GLOB sources CONFIGURE_DEPENDS cpp/*.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE gradsan::engine)
  # Their time is spent in the engine, so they are compiled for a quick build.
  target_compile_options(${name} PRIVATE -O0)
  add_dependencies(samples ${name})
endforeach()
