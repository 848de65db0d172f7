if(NOT ENVOI_PYTHON)
  return()
endif()

envoi_find_python_package(nanobind nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)
envoi_carry_license(nanobind ${NB_DIR}/include nanobind-dev)
# Debian's nanobind takes this library from a package of its own.
find_file(ROBIN_MAP_HEADER tsl/robin_map.h HINTS ${NB_DIR}/ext/robin_map/include NO_CACHE REQUIRED)
envoi_carry_notice(robin_map ${ROBIN_MAP_HEADER})

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${sources})
envoi_library(_core)
target_link_libraries(_core PRIVATE envoi)
