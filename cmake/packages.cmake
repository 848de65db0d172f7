# The optional parts compile against files in Python packages.

# For find_package. The prefix path of a wheel's build has the environment that pip installs into,
# which may hold another version than the one that we downloaded.
if(SKBUILD)
  set(ENVOI_ONLY_HINTS NO_DEFAULT_PATH)
endif()

# Sets `variable` to the folder of an installed Python package, or to "", without importing it.
function(envoi_find_python_package package variable)
  set(script "import importlib.util as u; print(*u.find_spec('${package}').submodule_search_locations, sep=';')")
  execute_process(COMMAND ${Python_EXECUTABLE} -c "${script}" OUTPUT_VARIABLE folder
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

# Unpacks the paths UNPACK of the wheels WHEELS, and sets `variable` to the folder that has them.
# As build requirements these packages would be installed whole, with all that they depend on.
function(envoi_download_wheels part variable)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "WHEELS;UNPACK")
  string(MD5 digest "${ARGN}")
  set(folder ${PROJECT_BINARY_DIR}/packages/${digest})
  set(${variable} ${folder} PARENT_SCOPE)
  if(EXISTS ${folder}/complete)
    return()
  endif()

  list(JOIN arg_WHEELS " " names)
  message(STATUS "Downloading ${names} for ENVOI_${part}")
  # The files that we take are the same for every version of Python, but not each has a wheel.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m pip download --quiet --no-deps --only-binary :all:
            --python-version 3.11 --dest ${folder}/wheels ${arg_WHEELS}
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "pip could not download ${names}. To build without that part of Envoi, "
                        "set the environment variable ENVOI_${part}=OFF.")
  endif()
  file(GLOB wheels ${folder}/wheels/*.whl)
  foreach(wheel IN LISTS wheels)
    file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${folder} PATTERNS ${arg_UNPACK})
  endforeach()
  file(REMOVE_RECURSE ${folder}/wheels)
  file(TOUCH ${folder}/complete)
endfunction()

# Sets `variable` to the folder of `package`, which has C++ headers and libraries. A wheel is built
# against exactly `version` of `distribution`, since its extra will install that.
function(envoi_find_native_package part package distribution version variable)
  envoi_find_python_package(${package} folder)
  if(SKBUILD)
    set(script "import importlib.metadata as m; print(m.version('${distribution}').split('+')[0])")
    execute_process(COMMAND ${Python_EXECUTABLE} -c "${script}" OUTPUT_VARIABLE installed
                    OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(NOT installed STREQUAL version)
      envoi_download_wheels(${part} root WHEELS ${distribution}==${version}
                            UNPACK ${package}/include ${package}/lib ${package}/share)
      set(folder ${root}/${package})
    endif()
  endif()
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

# Sets `variable` to the folder of MLX's package, or to "".
function(envoi_find_mlx_package variable)
  if(APPLE)
    set(distribution mlx-metal)
  else()
    set(distribution mlx-cpu)
  endif()
  envoi_find_native_package(MLX mlx ${distribution} ${ENVOI_MLX_VERSION} folder)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

# Lets `target` find the libraries of `package` once it is installed. A wheel is installed beside
# that package; any other build uses the `folder` that it linked.
function(envoi_find_at_run_time target package folder)
  if(SKBUILD)
    set(folder ${ENVOI_ORIGIN}/../${package}/lib)
  endif()
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${folder})
endfunction()

# Reports that an optional part cannot be built, which is an error if it was asked for.
function(envoi_missing part reason)
  if(ENVOI_${part} STREQUAL "AUTO")
    message(NOTICE "Building without ENVOI_${part}: ${reason}")
  else()
    message(FATAL_ERROR "ENVOI_${part} is ON, but ${reason}")
  endif()
endfunction()
