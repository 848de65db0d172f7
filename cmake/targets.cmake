# The warnings, arithmetic and private headers that all of our targets share.
function(envoi_compile_options target)
  # Contraction is off so that a formula rounds as it is written, on every processor.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
                                           -ffp-contract=off)
  if(ENVOI_WERROR)
    target_compile_options(${target} PRIVATE -Werror)
  endif()
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
endfunction()

if(APPLE)
  set(ENVOI_ORIGIN "@loader_path")
else()
  set(ENVOI_ORIGIN "$ORIGIN")
endif()

if(ENVOI_PYTHON)
  # Everything goes in the Python package.
  set(ENVOI_BIN_DIR envoi/bin)
  set(ENVOI_LIB_DIR envoi)
  set(ENVOI_INCLUDE_DIR envoi/include)
  set(ENVOI_CMAKE_DIR envoi/cmake)
else()
  include(GNUInstallDirs)
  set(ENVOI_BIN_DIR ${CMAKE_INSTALL_BINDIR})
  set(ENVOI_LIB_DIR ${CMAKE_INSTALL_LIBDIR})
  set(ENVOI_INCLUDE_DIR ${CMAKE_INSTALL_INCLUDEDIR})
  set(ENVOI_CMAKE_DIR ${CMAKE_INSTALL_LIBDIR}/cmake/envoi)
endif()

# An installed library, which finds the others beside itself. `EXPORT name` lets users link it.
function(envoi_library target)
  envoi_compile_options(${target})
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${ENVOI_ORIGIN})
  install(TARGETS ${target} ${ARGN} LIBRARY DESTINATION ${ENVOI_LIB_DIR})
endfunction()

# The library envoi_<name>, which the runtime loads when the device <name> is first used.
function(envoi_device name)
  add_library(envoi_${name} SHARED ${ARGN})
  envoi_library(envoi_${name})
  target_link_libraries(envoi_${name} PRIVATE envoi)
endfunction()
