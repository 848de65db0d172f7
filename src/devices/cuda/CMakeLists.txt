if(NOT ENVOI_CUDA)
  return()
endif()
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  envoi_missing(CUDA "the cuda device needs Linux")
  return()
endif()

include(headers.cmake)
if(NOT CUDA_HEADERS OR NOT CUDNN_HEADERS)
  envoi_missing(CUDA "the headers of the CUDA 13 toolkit or of cuDNN 9 were not found")
  return()
endif()

file(GLOB kernel_files CONFIGURE_DEPENDS kernels/*.cuh)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/kernel_files.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DKERNELS=${CMAKE_CURRENT_SOURCE_DIR}/kernels -DOUTPUT=${embedded}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS ${kernel_files} embed.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
envoi_device(cuda ${sources} ${embedded})
target_include_directories(envoi_cuda SYSTEM PRIVATE ${CUDA_HEADERS} ${CUDNN_HEADERS})
target_link_libraries(envoi_cuda PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(SKBUILD)
  # A wheel must not remember a folder of the machine that built it.
  set(nvidia_packages "")
endif()
set_source_files_properties(system/shared_library.cpp PROPERTIES
                            COMPILE_DEFINITIONS ENVOI_NVIDIA_PACKAGES="${nvidia_packages}")
set_source_files_properties(libraries/cublas.cpp libraries/cudnn.cpp libraries/cufft.cpp PROPERTIES
                            COMPILE_OPTIONS -Wno-deprecated-declarations)
