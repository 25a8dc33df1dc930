enable_testing()
find_package(GTest REQUIRED)

# The sources given are compiled with the sanitizers. The rest of the engine comes from its library.
function(shardwise_test name sanitizers)
  add_executable(${name} ${ARGN})
  shardwise_unity(${name})
  target_compile_options(${name} PRIVATE -fsanitize=${sanitizers} -fno-sanitize-recover=all -Og -g1)
  target_link_options(${name} PRIVATE -fsanitize=${sanitizers})
  target_link_libraries(${name} PRIVATE shardwise_engine GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

shardwise_group(test tests/cpp tests/cpp/files)
shardwise_test(shardwise_tests address,undefined ${test_sources} ${base_sources} ${load_sources} ${runtime_sources})

# The code where threads meet.
shardwise_group(thread_test tests/cpp/threads)
shardwise_test(shardwise_thread_tests thread ${thread_test_sources} ${base_sources} ${runtime_sources})

include(cmake/op_tests.cmake)
