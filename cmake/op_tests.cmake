# Single operations and collectives against float64 code, on every device. They test the library as it ships, so they
# have no sanitizers.
shardwise_group(op_test tests/cpp/ops)
add_executable(shardwise_op_tests ${op_test_sources})
shardwise_unity(shardwise_op_tests)
target_compile_options(shardwise_op_tests PRIVATE -O1 -g0)
target_compile_definitions(shardwise_op_tests PRIVATE SHARDWISE_TOOLKIT_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
target_link_libraries(shardwise_op_tests PRIVATE shardwise_engine GTest::gtest)
add_test(NAME shardwise_op_tests COMMAND shardwise_op_tests)
