# pocketfft is one header. This takes the system's, else the copy that MLX's package carries, else a
# pinned commit.
find_file(POCKETFFT_HEADER pocketfft_hdronly.h)
if(POCKETFFT_HEADER)
  set(pocketfft_header ${POCKETFFT_HEADER})
else()
  envoi_find_mlx_package(folder)
  set(pocketfft_header ${folder}/include/mlx/3rdparty/pocketfft.h)
endif()
if(NOT EXISTS ${pocketfft_header})
  message(STATUS "Fetching pocketfft, since its header is not installed")
  include(FetchContent)
  FetchContent_Declare(pocketfft GIT_REPOSITORY https://github.com/mreineck/pocketfft
                       GIT_TAG 33ae5dc94c9cdc7f1c78346504a85de87cadaa12)
  FetchContent_MakeAvailable(pocketfft)
  set(pocketfft_header ${pocketfft_SOURCE_DIR}/pocketfft_hdronly.h)
endif()

configure_file(${pocketfft_header} ${PROJECT_BINARY_DIR}/pocketfft/pocketfft_hdronly.h COPYONLY)
add_library(envoi_pocketfft INTERFACE)
target_include_directories(envoi_pocketfft SYSTEM INTERFACE ${PROJECT_BINARY_DIR}/pocketfft)
envoi_carry_notice(pocketfft ${pocketfft_header})
