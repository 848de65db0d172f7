cmake_minimum_required(VERSION 3.28)
project(score_pte LANGUAGES CXX)

find_package(envoi 0.1 REQUIRED COMPONENTS executorch)

add_executable(score_pte score_pte.cpp)
# ExecuTorch's own kernels run whatever was not delegated.
target_link_libraries(score_pte PRIVATE envoi::executorch executorch::kernels_optimized)
