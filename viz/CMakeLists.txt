find_package(nlohmann_json REQUIRED)

# Sets `variable` to the files of page/, joined in order.
function(gradsan_read_assets variable)
  set(joined "")
  foreach(name IN LISTS ARGN)
    file(READ page/${name} text)
    string(APPEND joined "${text}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${name})
  endforeach()
  set(${variable} "${joined}" PARENT_SCOPE)
endfunction()

gradsan_read_assets(page_template page.html)
gradsan_read_assets(page_style page.css graph.css)
gradsan_read_assets(page_script model.js layout.js draw.js camera.js page.js)
configure_file(page/assets.cpp.in assets.cpp @ONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(gradsan_viz STATIC ${sources} ${CMAKE_CURRENT_BINARY_DIR}/assets.cpp)
target_link_libraries(gradsan_viz PUBLIC gradsan_analyzers PRIVATE nlohmann_json::nlohmann_json)
# A report is written once, so these files are compiled for a quick build and a small program.
set_source_files_properties(json.cpp sarif.cpp page/graphs.cpp PROPERTIES COMPILE_OPTIONS -O1)
