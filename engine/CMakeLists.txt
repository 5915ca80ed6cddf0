include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

find_package(Threads REQUIRED)
find_library(GRADSAN_OPENBLAS_LIBRARY openblas REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)

# Ops register themselves, but a linker leaves out the files of a static library that nothing refers to.
# So each op file defines a symbol (see dispatch/op.hpp), and the registry refers to them all.
file(GLOB_RECURSE op_files CONFIGURE_DEPENDS ops/*.cpp)
set(declarations "")
set(addresses "")
foreach(file IN LISTS op_files)
  file(RELATIVE_PATH name ${CMAKE_CURRENT_SOURCE_DIR} ${file})
  string(MAKE_C_IDENTIFIER "gradsan_${name}" symbol)
  set_source_files_properties(${file} PROPERTIES COMPILE_DEFINITIONS GRADSAN_OP_FILE=${symbol})
  string(APPEND declarations "extern const char ${symbol};\n")
  string(APPEND addresses "&${symbol},\n")
endforeach()
file(CONFIGURE OUTPUT op_files.cpp CONTENT
  "extern \"C\" {\n${declarations}extern const char* const gradsan_op_files[] = {\n${addresses}};\n}\n")

add_library(gradsan_engine STATIC ${sources} ${CMAKE_CURRENT_BINARY_DIR}/op_files.cpp)
add_library(gradsan::engine ALIAS gradsan_engine)
set_target_properties(gradsan_engine PROPERTIES EXPORT_NAME engine POSITION_INDEPENDENT_CODE ON)
target_compile_features(gradsan_engine PUBLIC cxx_std_20)
target_include_directories(gradsan_engine
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(gradsan_engine PRIVATE GRADSAN_VERSION="${PROJECT_VERSION}")
# The math flags let loops with sqrt and comparisons be vectorised; they change no result. Integer tensors
# wrap around on overflow, as in PyTorch.
target_compile_options(gradsan_engine PRIVATE
  -fwrapv -fopenmp-simd -fno-math-errno -fno-trapping-math -fno-semantic-interposition)
target_link_libraries(gradsan_engine PRIVATE
  $<BUILD_INTERFACE:${GRADSAN_OPENBLAS_LIBRARY}> $<INSTALL_INTERFACE:gradsan::openblas>
  Threads::Threads ${CMAKE_DL_LIBS})

# A static library is initialised after the program that links it. Giving its initialisers a priority puts
# the ops in place before the program's global tensors are made.
if(CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF" AND CMAKE_OBJCOPY)
  add_custom_command(TARGET gradsan_engine POST_BUILD
    COMMAND ${CMAKE_OBJCOPY} --rename-section .init_array=.init_array.00300 $<TARGET_FILE:gradsan_engine>)
endif()

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gradsan)
write_basic_package_version_file(gradsanConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS gradsan_engine EXPORT gradsanTargets ARCHIVE COMPONENT engine)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT engine)
install(EXPORT gradsanTargets NAMESPACE gradsan:: DESTINATION ${config_dir} COMPONENT engine)
install(FILES gradsanConfig.cmake ${CMAKE_CURRENT_BINARY_DIR}/gradsanConfigVersion.cmake
  DESTINATION ${config_dir} COMPONENT engine)
