cmake_minimum_required(VERSION 3.28)
project(complete LANGUAGES C CXX)

find_package(envoi 0.1 REQUIRED COMPONENTS executorch)

# The executorch package has no C++ library of the LLM runner, so it is compiled from the source.
set(EXECUTORCH_SOURCE "" CACHE PATH "A checkout of ExecuTorch, with its tokenizers submodule")
set(llm ${EXECUTORCH_SOURCE}/extension/llm)
if(NOT EXISTS ${llm}/tokenizers/CMakeLists.txt)
  message(FATAL_ERROR "Set EXECUTORCH_SOURCE to a checkout that has extension/llm/tokenizers.")
endif()

# The patterns of most tokenizer.json files look ahead.
set(SUPPORT_REGEX_LOOKAHEAD ON CACHE BOOL "")
add_subdirectory(${llm}/tokenizers tokenizers EXCLUDE_FROM_ALL)

file(GLOB runner_sources ${llm}/runner/*.cpp)
list(FILTER runner_sources EXCLUDE REGEX "/pybindings\\.cpp$")
add_executable(complete complete.cpp ${runner_sources} ${llm}/sampler/sampler.cpp
               ${EXECUTORCH_SOURCE}/extension/memory_allocator/cpu_caching_malloc_allocator.cpp)

# ExecuTorch's headers are included as <executorch/...>, whatever the checkout is called.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include)
file(CREATE_LINK ${EXECUTORCH_SOURCE} ${PROJECT_BINARY_DIR}/include/executorch SYMBOLIC)
target_include_directories(complete SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/include)
target_link_libraries(complete PRIVATE envoi::executorch executorch::kernels_optimized tokenizers)
