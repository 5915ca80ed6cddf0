# find_package(gradsan) gives the target gradsan::engine.
include(CMakeFindDependencyMacro)
find_dependency(Threads)

if(NOT TARGET gradsan::openblas)
  find_library(GRADSAN_OPENBLAS_LIBRARY openblas)
  if(NOT GRADSAN_OPENBLAS_LIBRARY)
    set(gradsan_FOUND FALSE)
    set(gradsan_NOT_FOUND_MESSAGE "gradsan needs OpenBLAS (libopenblas-dev), or its path in GRADSAN_OPENBLAS_LIBRARY")
    return()
  endif()
  add_library(gradsan::openblas UNKNOWN IMPORTED)
  set_target_properties(gradsan::openblas PROPERTIES IMPORTED_LOCATION ${GRADSAN_OPENBLAS_LIBRARY})
endif()

include(${CMAKE_CURRENT_LIST_DIR}/gradsanTargets.cmake)
