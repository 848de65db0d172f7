cmake_minimum_required(VERSION 3.28)
project(envoi VERSION 0.1.0 LANGUAGES CXX)

option(ENVOI_PYTHON "Build the Python module, and install as a Python package" OFF)
option(ENVOI_TESTS "Build the C++ tests" OFF)
option(ENVOI_WERROR "Treat warnings as errors" OFF)
foreach(part CUDA MLX EXECUTORCH)
  set(ENVOI_${part} AUTO CACHE STRING "ON, OFF, or AUTO to build it where its dependency is found")
endforeach()

# Neither has a stable C++ ABI, so the extras in pyproject.toml name the same versions.
set(ENVOI_EXECUTORCH_VERSION 1.5.1)
set(ENVOI_MLX_VERSION 0.32.5)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The core finds the devices beside itself, in the build tree as in the installed package.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(cmake/targets.cmake)
include(cmake/packages.cmake)
include(cmake/licenses.cmake)
include(cmake/sanitizers.cmake)
include(cmake/flatbuffers.cmake)
include(cmake/xxhash.cmake)

if(ENVOI_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.11 COMPONENTS Interpreter)
endif()

find_package(Threads REQUIRED)
envoi_generate_schema(schema/program.fbs schema_header)
file(GLOB core_sources CONFIGURE_DEPENDS
     src/ir/*.cpp src/recipes/*.cpp src/format/*.cpp src/passes/*.cpp src/fusion/*.cpp
     src/runtime/*.cpp src/generation/*.cpp)
add_library(envoi SHARED ${core_sources} ${schema_header})
envoi_library(envoi EXPORT envoi-targets)
target_compile_features(envoi INTERFACE cxx_std_20)
target_include_directories(envoi PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                        $<INSTALL_INTERFACE:${ENVOI_INCLUDE_DIR}>)
target_include_directories(envoi SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(envoi PRIVATE envoi_flatbuffers envoi_xxhash Threads::Threads ${CMAKE_DL_LIBS})
# A program that links another version of FlatBuffers, as libexecutorch does, must not replace ours.
set_source_files_properties(src/format/header.cpp src/format/read.cpp src/format/write.cpp PROPERTIES
                            COMPILE_OPTIONS -fvisibility-inlines-hidden)

file(GLOB device_lists CONFIGURE_DEPENDS src/devices/*/CMakeLists.txt src/bindings/*/CMakeLists.txt)
foreach(list_file IN LISTS device_lists)
  cmake_path(GET list_file PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
add_subdirectory(src/runner)
include(cmake/install.cmake)

if(ENVOI_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
endif()
