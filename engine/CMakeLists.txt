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
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(gradsan_engine PRIVATE GRADSAN_VERSION="${PROJECT_VERSION}")
# The math flags let loops with sqrt and comparisons be vectorised; they change no result. Integer tensors
# wrap around on overflow, as in PyTorch.
target_compile_options(gradsan_engine PRIVATE
  -fwrapv -fopenmp-simd -fno-math-errno -fno-trapping-math -fno-semantic-interposition)
target_link_libraries(gradsan_engine PRIVATE ${GRADSAN_OPENBLAS_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
