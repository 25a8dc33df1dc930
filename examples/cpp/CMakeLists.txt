cmake_minimum_required(VERSION 3.20)
project(generate LANGUAGES CXX)

find_package(shardwise REQUIRED)
add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE shardwise::shardwise)
