# fmt and nlohmann_json are used as headers only, and zlib by the program alone. A system package or
# conda provides them for a plain build, and the wheel's build requirements for pip. Nothing is
# downloaded.
find_package(Threads REQUIRED)

if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
    OUTPUT_VARIABLE python_path COMMAND_ERROR_IS_FATAL ANY)
  foreach(directory IN LISTS python_path)
    list(APPEND CMAKE_PREFIX_PATH "${directory}/cmeel.prefix" "${directory}/nlohmann_json")
  endforeach()
endif()

find_package(fmt 9.1 REQUIRED)

# At run time it is the system's, which every manylinux has. A Python distribution keeps its copy in
# lib64, where Debian's CMake does not look.
find_library(ZLIB_LIBRARY z PATH_SUFFIXES lib64)
find_package(ZLIB REQUIRED)

# The Python distribution of nlohmann_json has the headers but no CMake package.
find_package(nlohmann_json 3.11.2 QUIET)
if(NOT nlohmann_json_FOUND)
  find_path(NLOHMANN_JSON_INCLUDE_DIR nlohmann/json.hpp NO_CACHE REQUIRED)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${NLOHMANN_JSON_INCLUDE_DIR}")
endif()
