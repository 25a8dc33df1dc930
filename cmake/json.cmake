# Finds nlohmann/json: the system's package, or else the headers that `pip install nlohmann-json` provides.

find_package(nlohmann_json 3.11 CONFIG QUIET)
if(nlohmann_json_FOUND)
  return()
endif()

find_package(Python QUIET COMPONENTS Interpreter)
if(Python_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('nlohmann_json').submodule_search_locations[0])"
    OUTPUT_VARIABLE json_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${json_package}/include/nlohmann/json.hpp")
  message(FATAL_ERROR "nlohmann/json 3.11 or later is missing; install nlohmann-json3-dev, or pip install nlohmann-json")
endif()
add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${json_package}/include")
