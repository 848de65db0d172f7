# Writes OUTPUT, a C++ file that holds the text of each file in the folder KERNELS.
file(GLOB files ${KERNELS}/*.cuh)
set(entries "")
foreach(file IN LISTS files)
  cmake_path(GET file FILENAME name)
  file(READ ${file} text)
  string(APPEND entries "{\"${name}\", R\"kernel(${text})kernel\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"devices/cuda/system/compiler.h\"

std::span<const envoi::cuda::KernelFile> envoi::cuda::kernel_files() {
  static const KernelFile files[] = {\n${entries}};
  return files;
}
")
