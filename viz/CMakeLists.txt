find_package(nlohmann_json REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(gradsan_viz STATIC ${sources})
target_link_libraries(gradsan_viz PUBLIC gradsan_analyzers PRIVATE nlohmann_json::nlohmann_json)
# A report is written once, so these files are compiled for a quick build and a small program.
set_source_files_properties(json.cpp sarif.cpp PROPERTIES COMPILE_OPTIONS -O1)
