# Programs that tests/python/test_engine_recorder.py runs under gradsan.
add_executable(engine_scenarios scenarios/main.cpp scenarios/bugs.cpp scenarios/correct.cpp)
target_include_directories(engine_scenarios PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(engine_scenarios PRIVATE gradsan::engine)
target_compile_options(engine_scenarios PRIVATE -O0)
