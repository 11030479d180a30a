cmake_minimum_required(VERSION 3.18)
project(tokenleap LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE
  csrc/bindings.cpp csrc/cache.cpp csrc/dispatch.cpp csrc/pack.cpp csrc/pool.cpp csrc/quantize.cpp csrc/rank.cpp
  csrc/ops/attention.cpp csrc/ops/experts.cpp csrc/ops/linear.cpp csrc/ops/recurrent.cpp csrc/ops/rowwise.cpp
  csrc/ops/select.cpp
  csrc/isa/portable.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# Exactness needs every tile shape to round alike, so the compiler may not fuse a product and a sum by itself.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra)

set_source_files_properties(csrc/isa/portable.cpp PROPERTIES COMPILE_OPTIONS "-O2;-ftree-vectorize")

# Only these files are built for more than the baseline; dispatch.cpp picks among them at run time.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  target_compile_definitions(_native PRIVATE TOKENLEAP_X86)
  target_sources(_native PRIVATE csrc/isa/avx2.cpp csrc/isa/avx512.cpp)
  set_source_files_properties(csrc/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(csrc/isa/avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni;-mfma;-mf16c")
endif()

install(TARGETS _native LIBRARY DESTINATION tokenleap/backends/cpu)
