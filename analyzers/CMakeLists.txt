find_package(simdjson REQUIRED)
find_package(ZLIB REQUIRED)
find_package(fmt REQUIRED)
find_package(Boost REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(gradsan_analyzers STATIC ${sources})
target_include_directories(gradsan_analyzers PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(gradsan_analyzers
  PUBLIC gradsan_engine fmt::fmt Boost::headers Threads::Threads
  PRIVATE simdjson::simdjson ZLIB::ZLIB)
