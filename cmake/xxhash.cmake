# The system's xxHash, else a pinned release. Only its header is used, so nothing links to it.
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(XXHASH_INCLUDE_DIR)
  set(xxhash_headers ${XXHASH_INCLUDE_DIR})
else()
  include(FetchContent)
  FetchContent_Declare(xxhash GIT_REPOSITORY https://github.com/Cyan4973/xxHash GIT_TAG v0.8.1
                       GIT_SHALLOW ON SOURCE_SUBDIR headers_only)
  FetchContent_MakeAvailable(xxhash)
  set(xxhash_headers ${xxhash_SOURCE_DIR})
endif()
add_library(envoi_xxhash INTERFACE)
target_include_directories(envoi_xxhash SYSTEM INTERFACE ${xxhash_headers})
envoi_carry_license(xxhash ${xxhash_headers} libxxhash-dev)
