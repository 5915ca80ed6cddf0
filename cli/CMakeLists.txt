find_package(Boost REQUIRED COMPONENTS program_options)
find_package(nlohmann_json REQUIRED)
find_package(spdlog REQUIRED)
find_package(ZLIB REQUIRED)
find_path(TOMLPLUSPLUS_INCLUDE_DIR toml++/toml.h REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(gradsan ${sources})
target_include_directories(gradsan SYSTEM PRIVATE ${TOMLPLUSPLUS_INCLUDE_DIR})
target_link_libraries(gradsan PRIVATE
  gradsan_viz gradsan_analyzers Boost::program_options nlohmann_json::nlohmann_json spdlog::spdlog ZLIB::ZLIB)
# Nothing here is hot, and the libraries' templates compile much faster so.
target_compile_options(gradsan PRIVATE -O0)

# The package lies at a fixed place relative to the program, in the build folder as after an install.
set(package_dir share/gradsan/python)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${package_dir})
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/gradsan ${PROJECT_BINARY_DIR}/${package_dir}/gradsan SYMBOLIC)
set_target_properties(gradsan PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_compile_definitions(gradsan PRIVATE GRADSAN_VERSION="${PROJECT_VERSION}")

install(TARGETS gradsan RUNTIME DESTINATION bin COMPONENT cli)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/python/gradsan DESTINATION ${package_dir} COMPONENT cli
  PATTERN __pycache__ EXCLUDE)
include(wheel.cmake)
