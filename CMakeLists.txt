cmake_minimum_required(VERSION 3.18...3.31)
project(aiotensor LANGUAGES CXX)

option(AIOTENSOR_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB SOURCES CONFIGURE_DEPENDS csrc/*/*.cpp)
# In a domain of its own, no other library's exception translator can come before ours.
nanobind_add_module(_core NB_DOMAIN aiotensor STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE ${SOURCES})
target_include_directories(_core PRIVATE csrc)
target_compile_features(_core PRIVATE cxx_std_17)
target_link_libraries(_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(NOT MSVC)
  target_compile_options(_core PRIVATE -Wall -Wextra -Wshadow -Wconversion)
  if(AIOTENSOR_WERROR)
    target_compile_options(_core PRIVATE -Werror)
  endif()
endif()

install(TARGETS _core LIBRARY DESTINATION aiotensor/_base)
