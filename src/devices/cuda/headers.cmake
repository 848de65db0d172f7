# Sets CUDA_HEADERS and CUDNN_HEADERS. Only headers are needed to build: the libraries are loaded
# when a model needs them, by the major versions in these headers.

function(envoi_require_define result file pattern)
  if(EXISTS ${file})
    file(STRINGS ${file} matches REGEX "^#define ${pattern}$")
  endif()
  if(NOT matches)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(envoi_is_cuda_13 result folder)
  envoi_require_define(${result} ${folder}/cuda.h "CUDA_VERSION 13[0-9][0-9][0-9]")
  envoi_require_define(${result} ${folder}/cufft.h "CUFFT_VER_MAJOR 12")
  return(PROPAGATE ${result})
endfunction()

function(envoi_is_cudnn_9 result folder)
  envoi_require_define(${result} ${folder}/cudnn_version.h "CUDNN_MAJOR 9")
  return(PROPAGATE ${result})
endfunction()

envoi_find_python_package(nvidia nvidia_packages)
if(nvidia_packages)
  list(GET nvidia_packages 0 nvidia_packages)
endif()
find_path(CUDA_HEADERS cublasLt.h VALIDATOR envoi_is_cuda_13
          HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES include)
find_path(CUDNN_HEADERS cudnn.h VALIDATOR envoi_is_cudnn_9
          HINTS ${CUDA_HEADERS} ${nvidia_packages}/cudnn/include)

# The wheels that have the headers come to 1 GB, which is asked only of those who may use them.
if(SKBUILD AND (NOT ENVOI_CUDA STREQUAL "AUTO" OR EXISTS /dev/nvidiactl))
  if(NOT CUDA_HEADERS)
    envoi_download_wheels(CUDA root UNPACK nvidia/cu13/include
      WHEELS nvidia-cublas==13.1.1.3 nvidia-cuda-cccl==13.0.85 nvidia-cuda-crt==13.0.88
             nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96 nvidia-cufft==12.0.0.61)
    set(CUDA_HEADERS ${root}/nvidia/cu13/include)
  endif()
  if(NOT CUDNN_HEADERS)
    envoi_download_wheels(CUDA root UNPACK nvidia/cudnn/include WHEELS nvidia-cudnn-cu13==9.24.0.43)
    set(CUDNN_HEADERS ${root}/nvidia/cudnn/include)
  endif()
endif()
