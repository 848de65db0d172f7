# The system's FlatBuffers if it has both the headers and flatc, else a pinned release.
find_path(FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h)
# Generated code must match the headers, and ExecuTorch puts a flatc of another version on the PATH.
find_program(FLATC flatc PATHS ${FLATBUFFERS_INCLUDE_DIR}/../bin NO_DEFAULT_PATH)
add_library(envoi_flatbuffers INTERFACE)

if(FLATBUFFERS_INCLUDE_DIR AND FLATC)
  set(flatc ${FLATC})
  target_include_directories(envoi_flatbuffers SYSTEM INTERFACE ${FLATBUFFERS_INCLUDE_DIR})
  envoi_carry_license(flatbuffers ${FLATBUFFERS_INCLUDE_DIR} libflatbuffers-dev)
else()
  message(STATUS "Fetching FlatBuffers, since its headers and flatc are not both installed")
  include(FetchContent)
  set(FLATBUFFERS_BUILD_TESTS OFF)
  set(FLATBUFFERS_INSTALL OFF)
  FetchContent_Declare(flatbuffers GIT_REPOSITORY https://github.com/google/flatbuffers
                       GIT_TAG v24.3.25 GIT_SHALLOW ON SYSTEM EXCLUDE_FROM_ALL)
  FetchContent_MakeAvailable(flatbuffers)
  set(flatc flatc)
  target_link_libraries(envoi_flatbuffers INTERFACE flatbuffers)
  envoi_carry_license(flatbuffers ${flatbuffers_SOURCE_DIR} libflatbuffers-dev)
endif()

function(envoi_generate_schema schema header_variable)
  cmake_path(GET schema STEM stem)
  set(folder ${PROJECT_BINARY_DIR}/generated)
  add_custom_command(
    OUTPUT ${folder}/${stem}_generated.h
    COMMAND ${flatc} --cpp --scoped-enums -o ${folder} ${PROJECT_SOURCE_DIR}/${schema}
    DEPENDS ${schema} ${flatc})
  set(${header_variable} ${folder}/${stem}_generated.h PARENT_SCOPE)
endfunction()
