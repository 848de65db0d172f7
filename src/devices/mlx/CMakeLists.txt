if(ENVOI_MLX STREQUAL "OFF")
  return()
endif()

envoi_find_python_package(mlx mlx_package)
find_package(MLX CONFIG QUIET HINTS ${mlx_package})
if(NOT MLX_FOUND)
  envoi_missing(MLX "the mlx package is not installed")
  return()
endif()

envoi_device(mlx composites.cpp device.cpp elementwise.cpp operators.cpp plan.cpp quantized.cpp
             storage.cpp worker.cpp)
target_link_libraries(envoi_mlx PRIVATE mlx)
# A wheel is installed beside the mlx package; any other build uses the one that it linked.
if(SKBUILD)
  set_property(TARGET envoi_mlx APPEND PROPERTY INSTALL_RPATH ${ENVOI_ORIGIN}/../mlx/lib)
else()
  set_property(TARGET envoi_mlx APPEND PROPERTY INSTALL_RPATH ${MLX_LIBRARY_DIRS})
endif()
