# The engine's side of tests/python/test_engine_parity.py.
add_executable(parity_interpreter interpreter.cpp)
target_link_libraries(parity_interpreter PRIVATE gradsan::engine)
target_compile_options(parity_interpreter PRIVATE -O0)
