add_executable(envoi-run draft.cpp main.cpp npy.cpp)
envoi_compile_options(envoi-run)
target_link_libraries(envoi-run PRIVATE envoi)

cmake_path(RELATIVE_PATH ENVOI_LIB_DIR BASE_DIRECTORY ${ENVOI_BIN_DIR} OUTPUT_VARIABLE to_libraries)
set_target_properties(envoi-run PROPERTIES INSTALL_RPATH ${ENVOI_ORIGIN}/${to_libraries})
install(TARGETS envoi-run RUNTIME DESTINATION ${ENVOI_BIN_DIR})
