# The component `wheel`: the program in gradsan/_bin, and in gradsan/_lib all that it loads but the C library.

# Unlike DT_RUNPATH, DT_RPATH also serves the libraries that those libraries load.
target_link_options(gradsan PRIVATE LINKER:--disable-new-dtags)
set_property(TARGET gradsan APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../_lib")
# Otherwise CMake pads the built program's path with empty entries, which mean the working directory.
set_target_properties(gradsan PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS gradsan RUNTIME DESTINATION gradsan/_bin COMPONENT wheel EXCLUDE_FROM_ALL)

install(CODE [[
  set(package "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/gradsan")
  file(GET_RUNTIME_DEPENDENCIES
    EXECUTABLES "$<TARGET_FILE:gradsan>"
    RESOLVED_DEPENDENCIES_VAR libraries
    PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|mvec|dl|rt|pthread)\\.so")
  file(MAKE_DIRECTORY "${package}/_lib")
  foreach(library IN LISTS libraries)
    cmake_path(GET library FILENAME name)
    file(REAL_PATH "${library}" real)
    file(COPY_FILE "${real}" "${package}/_lib/${name}")

    # A library travels with its licence, where the system can name it.
    cmake_path(GET real FILENAME real_name)
    execute_process(COMMAND dpkg-query --search "*-linux-gnu*/${real_name}" OUTPUT_VARIABLE owner ERROR_QUIET)
    string(REGEX MATCH "^[^:]+" owner "${owner}")
    if(EXISTS "/usr/share/doc/${owner}/copyright")
      file(COPY_FILE "/usr/share/doc/${owner}/copyright" "${package}/_lib/${name}.copyright")
    endif()
  endforeach()
]] COMPONENT wheel EXCLUDE_FROM_ALL)
