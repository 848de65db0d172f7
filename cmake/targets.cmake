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

# A library that is installed in the Python package. It finds the others beside itself.
function(envoi_library target)
  envoi_compile_options(${target})
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${ENVOI_ORIGIN})
  install(TARGETS ${target} LIBRARY DESTINATION envoi)
endfunction()

# The library envoi_<name>, which the runtime loads when the device <name> is first used.
function(envoi_device name)
  add_library(envoi_${name} SHARED ${ARGN})
  envoi_library(envoi_${name})
  target_link_libraries(envoi_${name} PRIVATE envoi)
endfunction()

# Sets `variable` to the folder of an installed Python package, or to "", without importing it.
function(envoi_find_python_package package variable)
  set(script "import importlib.util as u; print(*u.find_spec('${package}').submodule_search_locations)")
  execute_process(COMMAND ${Python_EXECUTABLE} -c "${script}" OUTPUT_VARIABLE folder
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

# Reports that an optional part cannot be built, which is an error if it was asked for.
function(envoi_missing part reason)
  if(ENVOI_${part} STREQUAL "AUTO")
    message(STATUS "Building without ${part}: ${reason}")
  else()
    message(FATAL_ERROR "ENVOI_${part} is ON, but ${reason}")
  endif()
endfunction()
