find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(envoi_tests ${test_sources})
envoi_compile_options(envoi_tests)
# Compiling the tests takes far longer than running them.
target_compile_options(envoi_tests PRIVATE -O0)
target_link_libraries(envoi_tests PRIVATE envoi GTest::gmock GTest::gtest_main)
add_test(NAME core COMMAND envoi_tests)

if(TARGET envoi_cuda)
  add_subdirectory(cuda)
endif()
