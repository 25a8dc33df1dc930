enable_testing()
find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
add_executable(shardwise_tests ${test_sources})
target_link_libraries(shardwise_tests PRIVATE shardwise_engine GTest::gtest_main)
add_test(NAME engine COMMAND shardwise_tests)

# The code that reads and writes files is compiled again, with AddressSanitizer and UndefinedBehaviorSanitizer.
file(GLOB sanitized_sources CONFIGURE_DEPENDS tests/cpp/sanitized/*.cpp src/load/*.cpp)
add_executable(shardwise_sanitized_tests ${sanitized_sources} src/core/checksum.cpp src/core/dtype.cpp
  src/model/shard_plan.cpp src/model/spec.cpp)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(shardwise_sanitized_tests PRIVATE ${sanitizers} -Og -g1)
target_link_options(shardwise_sanitized_tests PRIVATE ${sanitizers})
target_link_libraries(shardwise_sanitized_tests PRIVATE shardwise_engine GTest::gtest_main)
add_test(NAME files COMMAND shardwise_sanitized_tests)

# So is the code where threads meet, with ThreadSanitizer.
file(GLOB threaded_sources CONFIGURE_DEPENDS tests/cpp/threads/*.cpp src/runtime/*.cpp)
list(FILTER threaded_sources EXCLUDE REGEX "(devices|footprint|preflight|self_test)\\.cpp$")
add_executable(shardwise_thread_tests ${threaded_sources} src/core/counter.cpp src/core/thread_pool.cpp
  src/comm/barrier.cpp src/comm/shared_memory.cpp)
target_compile_options(shardwise_thread_tests PRIVATE -fsanitize=thread -Og -g1)
target_link_options(shardwise_thread_tests PRIVATE -fsanitize=thread)
target_link_libraries(shardwise_thread_tests PRIVATE shardwise_engine GTest::gtest_main)
add_test(NAME threads COMMAND shardwise_thread_tests)
