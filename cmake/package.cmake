# The install component `cpp`: what find_package(stepscope) needs, and the program.
include(CMakePackageConfigHelpers)

set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/stepscope")
write_basic_package_version_file(stepscopeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS stepscope EXPORT stepscopeTargets COMPONENT cpp)
install(TARGETS stepscope_cli COMPONENT cpp)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT cpp)
install(EXPORT stepscopeTargets NAMESPACE stepscope:: DESTINATION "${package_directory}"
  COMPONENT cpp)
install(FILES cmake/stepscopeConfig.cmake "${PROJECT_BINARY_DIR}/stepscopeConfigVersion.cmake"
  DESTINATION "${package_directory}" COMPONENT cpp)
