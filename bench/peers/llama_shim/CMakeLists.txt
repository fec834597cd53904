# Links llama.cpp, in its default configuration, behind the few C functions of shim.cc.
cmake_minimum_required(VERSION 3.18)
project(moekit_llama_shim C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(BUILD_SHARED_LIBS OFF CACHE BOOL "")
add_subdirectory(${LLAMA_SOURCE} llama EXCLUDE_FROM_ALL)

add_library(llama_shim MODULE shim.cc)
# The name changes with the functions, so that an older build is never loaded.
set_target_properties(llama_shim PROPERTIES OUTPUT_NAME llama_shim3)
target_link_libraries(llama_shim PRIVATE llama)
target_link_options(llama_shim PRIVATE -Wl,-Bsymbolic -Wl,--exclude-libs,ALL)
