if(NOT ENVOI_CUDA)
  return()
endif()
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  envoi_missing(CUDA "the cuda device needs Linux")
  return()
endif()

# Only the headers are needed to build. The libraries are loaded when a model needs them.
envoi_find_python_package(nvidia nvidia_packages)
find_path(CUDA_HEADERS cublasLt.h HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES include)
find_path(CUDNN_HEADERS cudnn.h HINTS ${CUDA_HEADERS} ${nvidia_packages}/cudnn/include)
if(NOT CUDA_HEADERS OR NOT CUDNN_HEADERS)
  envoi_missing(CUDA "the headers of the CUDA toolkit or of cuDNN were not found")
  return()
endif()
file(STRINGS ${CUDA_HEADERS}/cuda.h cuda_version REGEX "^#define CUDA_VERSION ")
string(REGEX MATCH "[0-9]+" cuda_version "${cuda_version}")
if(cuda_version LESS 13000)
  envoi_missing(CUDA "the CUDA toolkit is older than 13.0")
  return()
endif()

file(GLOB kernel_files CONFIGURE_DEPENDS kernels/*.cuh)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/kernel_files.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DKERNELS=${CMAKE_CURRENT_SOURCE_DIR}/kernels -DOUTPUT=${embedded}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS ${kernel_files} embed.cmake)

find_package(Threads REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
envoi_device(cuda ${sources} ${embedded})
target_include_directories(envoi_cuda SYSTEM PRIVATE ${CUDA_HEADERS} ${CUDNN_HEADERS})
target_link_libraries(envoi_cuda PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(system/shared_library.cpp PROPERTIES
                            COMPILE_DEFINITIONS ENVOI_NVIDIA_PACKAGES="${nvidia_packages}")
set_source_files_properties(libraries/cublas.cpp libraries/cudnn.cpp PROPERTIES
                            COMPILE_OPTIONS -Wno-deprecated-declarations)
