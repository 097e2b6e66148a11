# The install component `python`: the wheel's extension module and the program.
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN stepscope ${binding_sources})
target_link_libraries(_core PRIVATE stepscope)
stepscope_layer(_core bindings SEES ${stepscope_layers})

install(TARGETS _core LIBRARY DESTINATION stepscope COMPONENT python)
install(TARGETS stepscope_cli RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT python)
