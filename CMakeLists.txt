cmake_minimum_required(VERSION 3.18)
project(agspec LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_library(agspec STATIC
  agspec_core/native/adaptive_policy.cpp
  agspec_core/native/draft_lens.cpp
  agspec_core/native/drafter.cpp
  agspec_core/native/global_corpus.cpp
  agspec_core/native/live_corpus.cpp
  agspec_core/native/merge_model.cpp
  agspec_core/native/paper_policy.cpp
  agspec_core/native/policy.cpp
  agspec_core/native/polling.cpp
  agspec_core/native/session.cpp
  agspec_core/native/step_cost.cpp
  agspec_core/native/suffix_automaton.cpp
  agspec_core/native/suffix_tree.cpp
  agspec_core/native/vote_model.cpp
  agspec_core/native/voters.cpp)
target_include_directories(agspec PUBLIC agspec_core/native)
# Without errno, the learning loops vectorise.
target_compile_options(agspec PRIVATE -Wall -Wextra -fno-math-errno)
target_link_libraries(agspec PUBLIC Threads::Threads)

nanobind_add_module(_native agspec_core/native/bindings.cpp)
target_link_libraries(_native PRIVATE agspec)
install(TARGETS _native LIBRARY DESTINATION agspec_core)

nanobind_add_module(_lane NOMINSIZE sidecar/native/bindings.cpp sidecar/native/lane.cpp)
target_link_libraries(_lane PRIVATE agspec)
install(TARGETS _lane LIBRARY DESTINATION agspec_sidecar)
