# Links ggml and the expert layer in shim.cc into two libraries, one for each of ggml's thread back ends.
cmake_minimum_required(VERSION 3.18)
project(moekit_ggml_shim C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(BUILD_SHARED_LIBS OFF CACHE BOOL "")
set(GGML_OPENMP OFF CACHE BOOL "")
set(GGML_LLAMAFILE ON CACHE BOOL "")
add_subdirectory(${GGML_SOURCE} ggml EXCLUDE_FROM_ALL)

function(add_shim name)
  add_library(${name} MODULE shim.cc ${ARGN})
  # The name changes with the functions, so that an older build is never loaded.
  set_target_properties(${name} PROPERTIES OUTPUT_NAME ${name}2)
  target_link_libraries(${name} PRIVATE ggml-cpu ggml-base)
  # Other copies of ggml may be in the process, such as kt-kernel's.
  target_link_options(${name} PRIVATE -Wl,-Bsymbolic -Wl,--exclude-libs,ALL)
endfunction()

add_shim(threadpool)

# All of ggml's scheduling is in one file. A second copy built with OpenMP shadows the archive's.
find_package(OpenMP COMPONENTS C)
if(OpenMP_C_FOUND)
  add_library(openmp_scheduler OBJECT ${GGML_SOURCE}/src/ggml-cpu/ggml-cpu.c)
  foreach(property COMPILE_OPTIONS COMPILE_DEFINITIONS INCLUDE_DIRECTORIES)
    set_property(TARGET openmp_scheduler PROPERTY ${property} $<TARGET_PROPERTY:ggml-cpu,${property}>)
  endforeach()
  target_compile_definitions(openmp_scheduler PRIVATE GGML_USE_OPENMP)
  target_link_libraries(openmp_scheduler PRIVATE OpenMP::OpenMP_C)
  add_shim(openmp $<TARGET_OBJECTS:openmp_scheduler>)
  target_link_libraries(openmp PRIVATE OpenMP::OpenMP_C)
endif()
