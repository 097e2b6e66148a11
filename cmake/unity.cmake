# Compiles each folder of a target as one translation unit, or a few. A file by itself spends most
# of its time on nlohmann_json, fmt and the standard library.

# The names that `text` declares at the start of a line, which is where clang-format puts all that
# is at namespace scope.
function(stepscope_declared_names text result)
  string(REGEX REPLACE "\\[\\[[a-z_]+\\]\\] | : [^\n]*" "" text "${text}")
  string(REGEX REPLACE "[][({=;][^\n]*" "" text "${text}")
  string(REGEX MATCHALL "\n[A-Za-z][^\n]*[A-Za-z0-9_]" heads "${text}")
  list(FILTER heads EXCLUDE REGEX "^\n(namespace|template|TEST|INSTANTIATE|static_assert|using namespace|using [a-z]+::)")
  list(TRANSFORM heads REPLACE "^.*[\n *&]" "")
  set(${result} "${heads}" PARENT_SCOPE)
endfunction()

# Whether two lists have an item in common.
function(stepscope_overlap first second result)
  set(${result} FALSE PARENT_SCOPE)
  foreach(name IN LISTS first)
    if(name IN_LIST second)
      set(${result} TRUE PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# A file joins the first unit of its folder in which no name from an anonymous namespace would have
# two meanings. So files choose their private names freely, and a clash costs only time.
function(stepscope_compile_by_folder target)
  if(NOT STEPSCOPE_UNITY_BUILD)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    file(READ "${source}" text)
    string(REGEX MATCH "\nnamespace {\n.*\n}  // namespace\n" anonymous "${text}")
    stepscope_declared_names("${text}" names)
    stepscope_declared_names("${anonymous}" private_names)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    foreach(number RANGE 1 99)
      set(unit "${folder}${number}")
      stepscope_overlap("${private_names}" "${names_in_${unit}}" hides)
      stepscope_overlap("${names}" "${private_names_in_${unit}}" is_hidden)
      if(NOT hides AND NOT is_hidden)
        break()
      endif()
    endforeach()
    list(APPEND names_in_${unit} ${names})
    list(APPEND private_names_in_${unit} ${private_names})
    # Instrumenting the libraries' code again for each folder would double a sanitizer's build.
    if(STEPSCOPE_SANITIZERS AND NOT STEPSCOPE_BUILD_FUZZER)
      string(REPLACE "${folder}" "all" unit "${unit}")
    endif()
    set_source_files_properties("${source}" TARGET_DIRECTORY ${target}
      PROPERTIES UNITY_GROUP "${unit}")
  endforeach()
endfunction()
