enable_testing()
find_package(GTest REQUIRED)

# The sources are compiled again with the sanitizers. The rest of the engine comes from its library.
function(shardwise_test name sanitizers)
  add_executable(${name} ${portable_sources} ${ARGN})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ${SHARDWISE_UNITY})
  target_compile_options(${name} PRIVATE -fsanitize=${sanitizers} -fno-sanitize-recover=all -Og -g1)
  target_link_options(${name} PRIVATE -fsanitize=${sanitizers})
  target_link_libraries(${name} PRIVATE shardwise_engine GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp tests/cpp/files/*.cpp)
shardwise_test(shardwise_tests address,undefined ${test_sources})

# The code where threads meet.
file(GLOB thread_test_sources CONFIGURE_DEPENDS tests/cpp/threads/*.cpp)
shardwise_test(shardwise_thread_tests thread ${thread_test_sources})
