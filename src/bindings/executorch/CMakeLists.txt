if(NOT ENVOI_EXECUTORCH)
  return()
endif()

set(version ${ENVOI_EXECUTORCH_VERSION})
envoi_find_native_package(EXECUTORCH executorch executorch ${version} executorch_package)
find_package(executorch ${version} EXACT CONFIG QUIET HINTS ${executorch_package}
             ${ENVOI_ONLY_HINTS})
if(NOT TARGET executorch::runtime)
  envoi_missing(EXECUTORCH "version ${version} of the executorch package is not installed")
  return()
endif()

add_library(envoi_executorch SHARED arguments.cpp backend.cpp events.cpp loading.cpp reports.cpp)
envoi_library(envoi_executorch EXPORT envoi-executorch-targets)
set_target_properties(envoi_executorch PROPERTIES EXPORT_NAME executorch)
# The imported target would also write this machine's path into the library.
get_target_property(executorch_library executorch::runtime IMPORTED_LOCATION)
target_link_libraries(envoi_executorch PRIVATE envoi ${executorch_library})
target_include_directories(envoi_executorch SYSTEM PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
target_compile_definitions(envoi_executorch PRIVATE ${EXECUTORCH_COMPILE_DEFINITIONS})
cmake_path(NORMAL_PATH EXECUTORCH_RUNTIME_LIBRARY_DIR)
envoi_find_at_run_time(envoi_executorch executorch ${EXECUTORCH_RUNTIME_LIBRARY_DIR})
