# Compiles each folder of a target as one translation unit. A file by itself spends most of its time
# on nlohmann_json, fmt and the standard library. So the files of a folder share their anonymous
# namespace, and two of them cannot give one private name two meanings.
function(stepscope_compile_by_folder target)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ${STEPSCOPE_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties("${source}" TARGET_DIRECTORY ${target}
      PROPERTIES UNITY_GROUP "${folder}")
  endforeach()
endfunction()
