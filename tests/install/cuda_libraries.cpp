// Lets a test ask the installed cuda device for one of NVIDIA's libraries, on a machine with no
// GPU.

#include <iostream>

#include "devices/cuda/system/shared_library.h"

extern "C" void print_folder(const char* file, const char* symbol) {
  const envoi::cuda::SharedLibrary library(file, "it was not found");
  std::cout << envoi::cuda::folder_of(library.find<const void*>(symbol)).string() << '\n';
}
