if(ENVOI_EXECUTORCH STREQUAL "OFF")
  return()
endif()

envoi_find_python_package(executorch executorch_package)
find_package(executorch 1.5.1 EXACT CONFIG QUIET HINTS ${executorch_package})
if(NOT TARGET executorch::runtime)
  envoi_missing(EXECUTORCH "version 1.5.1 of the executorch package is not installed")
  return()
endif()

add_library(envoi_executorch SHARED arguments.cpp backend.cpp reports.cpp)
envoi_library(envoi_executorch)
# The imported target would also write this machine's path into the library.
get_target_property(executorch_library executorch::runtime IMPORTED_LOCATION)
target_link_libraries(envoi_executorch PRIVATE envoi ${executorch_library})
target_include_directories(envoi_executorch SYSTEM PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
target_compile_definitions(envoi_executorch PRIVATE ${EXECUTORCH_COMPILE_DEFINITIONS})
set_property(TARGET envoi_executorch APPEND PROPERTY INSTALL_RPATH
                                                     ${ENVOI_ORIGIN}/../executorch/lib)
