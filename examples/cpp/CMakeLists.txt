cmake_minimum_required(VERSION 3.20)
project(examples LANGUAGES CXX)

find_package(envoi 0.1 REQUIRED)

add_executable(score score.cpp)
target_link_libraries(score PRIVATE envoi::envoi)

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE envoi::envoi)
