# `make fuzz` builds this with clang. Other builds only list its sources, for clang-tidy.
add_executable(envoi_fuzz EXCLUDE_FROM_ALL budget.cpp dice.cpp mutate.cpp target.cpp)
envoi_compile_options(envoi_fuzz)
if(ENVOI_SANITIZE MATCHES "fuzzer")
  # Only the product's branches should guide the search.
  target_compile_options(envoi_fuzz PRIVATE -fno-sanitize=fuzzer-no-link,undefined)
  target_link_options(envoi_fuzz PRIVATE -fsanitize=fuzzer)
endif()
target_link_libraries(envoi_fuzz PRIVATE envoi envoi_cpu)
# The core must call the target's own open_device and operator new.
set_target_properties(envoi_fuzz PROPERTIES ENABLE_EXPORTS ON)
