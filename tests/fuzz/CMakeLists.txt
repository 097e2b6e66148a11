add_library(stepscope_fuzz_reader OBJECT forged_run.cpp read_every_way.cpp)
target_include_directories(stepscope_fuzz_reader PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_compile_definitions(stepscope_fuzz_reader
  INTERFACE FUZZ_FINDINGS="${CMAKE_CURRENT_SOURCE_DIR}/findings")
target_compile_options(stepscope_fuzz_reader PRIVATE -O0)
target_link_libraries(stepscope_fuzz_reader PUBLIC stepscope stepscope_private)

if(STEPSCOPE_BUILD_TESTS)
  target_link_libraries(stepscope_tests PRIVATE stepscope_fuzz_reader)
endif()

if(STEPSCOPE_BUILD_FUZZER)
  add_executable(stepscope_fuzzer fuzzer.cpp)
  target_link_libraries(stepscope_fuzzer PRIVATE stepscope_fuzz_reader)
  # A compiler from conda-forge has a newer C++ library than the system.
  target_link_options(stepscope_fuzzer PRIVATE -fsanitize=fuzzer -static-libstdc++)
else()
  # Compiled anyway, so that the compiler and clang-tidy keep checking it.
  target_sources(stepscope_fuzz_reader PRIVATE fuzzer.cpp)
  stepscope_compile_by_folder(stepscope_fuzz_reader)
endif()
