cmake_minimum_required(VERSION 3.20...4.0)
project(downslope LANGUAGES CXX)

option(DOWNSLOPE_AVX "On x86-64, build AVX2 and AVX-512 kernels too" ON)
option(DOWNSLOPE_WERROR "Treat compiler warnings as errors" OFF)
option(DOWNSLOPE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimization could move code between instruction sets.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" DOWNSLOPE_X86)
if(DOWNSLOPE_AVX AND DOWNSLOPE_X86)
  add_compile_definitions(DOWNSLOPE_AVX)
endif()

include_directories(cpp)
if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  message(FATAL_ERROR "The kernels use vector extensions that cl.exe lacks. Install Visual "
    "Studio's \"C++ Clang tools for Windows\", and set CXX=clang-cl or pass -T ClangCL.")
elseif(MSVC)
  # This is clang-cl, which takes Microsoft's flags. It ignores most of GCC's without this prefix.
  set(gnu_flag_prefix /clang:)
  add_compile_options(/W4 /utf-8 /bigobj -Wshadow $<$<BOOL:${DOWNSLOPE_WERROR}>:/WX>)
  add_compile_definitions(NOMINMAX)
else()
  add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${DOWNSLOPE_WERROR}>:-Werror>)
endif()

if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC cannot align the Windows stack beyond 16 bytes, yet spills AVX registers with aligned moves.
  add_compile_options(-Wa,-muse-unaligned-vector-move,-mbig-obj)
  add_link_options(-static)  # Python would not find MinGW's DLLs.
endif()

if(DOWNSLOPE_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

if(CMAKE_CROSSCOMPILING)
  find_package(Python REQUIRED COMPONENTS Development.Module)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
endif()
find_package(pybind11 CONFIG REQUIRED)

file(GLOB common_sources CONFIGURE_DEPENDS cpp/runtime/*.cpp cpp/bindings/*.cpp)
file(GLOB solve_bindings CONFIGURE_DEPENDS cpp/bindings/solve/*.cpp)
file(GLOB solve_sources CONFIGURE_DEPENDS cpp/solve/*.cpp)
pybind11_add_module(_core NO_EXTRAS ${common_sources} ${solve_bindings} ${solve_sources})
# In two units, pybind11's headers are compiled twice and not once a file.
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${common_sources} PROPERTIES UNITY_GROUP common)
set_source_files_properties(${solve_bindings} PROPERTIES UNITY_GROUP solve)
target_compile_definitions(_core PRIVATE
  DOWNSLOPE_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
install(TARGETS _core DESTINATION downslope)

find_package(Threads REQUIRED)
target_link_libraries(_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # glibc ends a daemon thread with GCC's unwinder. libc++ crashes then, if it has bound to LLVM's.
  include(CheckLinkerFlag)
  check_linker_flag(CXX -lgcc_s DOWNSLOPE_HAS_GCC_S)
  target_link_libraries(_core PRIVATE $<$<BOOL:${DOWNSLOPE_HAS_GCC_S}>:gcc_s>)
endif()
if(MINGW)
  target_link_libraries(_core PRIVATE synchronization)
  # The macros of windows.h must not reach the other files.
  set_source_files_properties(cpp/runtime/futex.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()

# Builds the kernels in namespace downslope::<isa>, with the compiler flags that follow.
file(GLOB kernel_sources CONFIGURE_DEPENDS cpp/kernels/*.cpp cpp/linear/*.cpp)
# The matrix products need fused multiply-adds, and promise no bits across thread counts.
set_source_files_properties(cpp/linear/pass.cpp cpp/linear/coordinates.cpp cpp/linear/cholesky.cpp
  cpp/linear/cross_products.cpp
  PROPERTIES COMPILE_OPTIONS ${gnu_flag_prefix}-ffp-contract=fast)
# On x86, GCC orders instructions by their latency only when asked. The codecs gain 5% to 10%.
set_source_files_properties(cpp/kernels/step.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
function(add_kernels isa)
  add_library(${isa} OBJECT ${kernel_sources})
  target_compile_definitions(${isa} PRIVATE DOWNSLOPE_ISA=${isa})
  # Without contraction, a loop's vector body and its scalar tail round alike.
  set(flags ${ARGN} -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=off)
  list(TRANSFORM flags PREPEND "${gnu_flag_prefix}")
  # GCC's parameters hold back its unrolling, which halves the code and makes it no slower.
  target_compile_options(${isa} PRIVATE ${flags}
    "$<$<CXX_COMPILER_ID:GNU>:--param=vect-epilogues-nomask=0;--param=max-completely-peel-times=4>"
    $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-pass-failed>)
  target_link_libraries(_core PRIVATE ${isa})
endfunction()

add_kernels(baseline)
if(DOWNSLOPE_AVX AND DOWNSLOPE_X86)
  add_kernels(avx2 -mavx2 -mfma -mtune=skylake)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
endif()
