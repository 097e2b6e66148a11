find_package(GTest CONFIG REQUIRED PATHS "${PROJECT_SOURCE_DIR}/build/googletest/usr")
include(GoogleTest)

add_subdirectory("${PROJECT_SOURCE_DIR}/examples/cpp_trainer" cpp_trainer)

# Libraries that import their allocator as torch's does, bound lazily and at load time.
foreach(binding lazy now)
  add_library(fake_c10_${binding} MODULE fakes/c10.cpp)
  set_target_properties(fake_c10_${binding} PROPERTIES CXX_VISIBILITY_PRESET default)
  target_link_options(fake_c10_${binding} PRIVATE "LINKER:-z,relro,-z,${binding}")
endforeach()
target_compile_options(fake_c10_now PRIVATE -fno-plt)

# And two that stand in for a GPU's.
foreach(fake c10_cuda nvml)
  add_library(fake_${fake} MODULE fakes/${fake}.cpp)
  set_target_properties(fake_${fake} PROPERTIES CXX_VISIBILITY_PRESET default)
  target_compile_features(fake_${fake} PRIVATE cxx_std_20)
endforeach()

# The tests are one translation unit for each batch of files, and not optimised: parsing GoogleTest
# once for each file would cost more than running them all.
file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(stepscope_tests ${test_sources})
set_target_properties(stepscope_tests PROPERTIES UNITY_BUILD ${STEPSCOPE_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 8)
target_compile_options(stepscope_tests PRIVATE -O0)
target_compile_definitions(stepscope_tests PRIVATE FAKES_DIRECTORY="${CMAKE_CURRENT_BINARY_DIR}"
  DOCS_DIRECTORY="${PROJECT_SOURCE_DIR}/docs")
target_link_libraries(stepscope_tests
  PRIVATE stepscope stepscope_private GTest::gtest_main ${CMAKE_DL_LIBS})
add_dependencies(stepscope_tests fake_c10_lazy fake_c10_now fake_c10_cuda fake_nvml)
gtest_discover_tests(stepscope_tests DISCOVERY_MODE PRE_TEST)
