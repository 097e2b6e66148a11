cmake_minimum_required(VERSION 3.20)
project(cpp_trainer CXX)

if(NOT TARGET stepscope::stepscope)
  find_package(stepscope REQUIRED)
endif()
add_executable(cpp_trainer trainer.cpp)
target_link_libraries(cpp_trainer PRIVATE stepscope::stepscope)
