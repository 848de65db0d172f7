if(NOT ENVOI_PYTHON)
  return()
endif()

envoi_find_python_package(nanobind nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)
envoi_carry_license(nanobind ${NB_DIR}/include nanobind-dev)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${sources})
envoi_library(_core)
target_link_libraries(_core PRIVATE envoi)
