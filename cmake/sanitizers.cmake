# `make fuzz` and `make tsan` set this, and use clang.
set(ENVOI_SANITIZE "" CACHE STRING "The value of -fsanitize for every target, if any")
if(ENVOI_SANITIZE)
  # The tests take longer to compile than to run, but the fuzzer needs its speed.
  set(level -O0)
  if(ENVOI_SANITIZE MATCHES "fuzzer")
    set(level -O1)
  endif()
  add_compile_options(-fsanitize=${ENVOI_SANITIZE} -fno-sanitize-recover=all ${level}
                      -gline-tables-only)
  add_link_options(-fsanitize=${ENVOI_SANITIZE})
  # An index past a vector's size may still be inside its allocation.
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()
if(ENVOI_SANITIZE MATCHES "fuzzer")
  # Tracing comparisons would slow the kernels severalfold, and the mutator knows the format.
  add_compile_options(-fno-sanitize-coverage=trace-cmp,stack-depth)
endif()
