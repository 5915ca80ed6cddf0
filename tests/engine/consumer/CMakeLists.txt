# A project of a user's: it takes the installed engine, or with GRADSAN_SOURCE the source tree.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(GRADSAN_SOURCE)
  include(FetchContent)
  FetchContent_Declare(gradsan SOURCE_DIR ${GRADSAN_SOURCE})
  FetchContent_MakeAvailable(gradsan)
else()
  find_package(gradsan REQUIRED)
endif()
find_package(Catch2 REQUIRED)

add_executable(gradients gradients.cpp)
target_link_libraries(gradients PRIVATE gradsan::engine Catch2::Catch2)
if(Catch2_VERSION VERSION_GREATER_EQUAL 3)
  target_link_libraries(gradients PRIVATE Catch2::Catch2WithMain)
endif()
