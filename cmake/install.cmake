# The public C++ interface: headers, and the package that find_package(envoi) reads.
include(CMakePackageConfigHelpers)

install(DIRECTORY include/envoi DESTINATION ${ENVOI_INCLUDE_DIR})
install(EXPORT envoi-targets NAMESPACE envoi:: DESTINATION ${ENVOI_CMAKE_DIR})
if(TARGET envoi_executorch)
  install(EXPORT envoi-executorch-targets NAMESPACE envoi:: DESTINATION ${ENVOI_CMAKE_DIR})
endif()

set(built_parts "")
foreach(part cpu cuda mlx executorch)
  if(TARGET envoi_${part})
    list(APPEND built_parts ${part})
  endif()
endforeach()
message(STATUS "Envoi's parts: ${built_parts}")

configure_file(cmake/envoi-config.cmake.in package/envoi-config.cmake @ONLY)
write_basic_package_version_file(package/envoi-config-version.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${ENVOI_CMAKE_DIR})
