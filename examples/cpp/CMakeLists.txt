# cmake -S examples/cpp -B build && cmake --build build && build/upscale small.png large.png
cmake_minimum_required(VERSION 3.18)
project(upscale C CXX)

find_package(OpenCV REQUIRED COMPONENTS core imgcodecs)
find_package(Threads REQUIRED)
find_program(CVDNN_ONNX cvdnn-onnx REQUIRED)

set(MODEL "${CMAKE_CURRENT_SOURCE_DIR}/../../cvdnn_onnx/cli/assets/upscaler.onnx")
set(LIBRARY "${CMAKE_CURRENT_BINARY_DIR}/upscaler")

# Add `--cpu all` for a program that must run on other machines than this one.
add_custom_command(
  OUTPUT "${LIBRARY}/upscaler.h" "${LIBRARY}/upscaler.c" "${LIBRARY}/upscaler.o"
  COMMAND "${CVDNN_ONNX}" compile "${MODEL}" -o "${LIBRARY}" --name upscaler --shape 1,3,192,192
  DEPENDS "${MODEL}"
  VERBATIM)

add_executable(upscale upscale.cpp "${LIBRARY}/upscaler.c" "${LIBRARY}/upscaler.o")
target_compile_features(upscale PRIVATE cxx_std_11)
target_include_directories(upscale PRIVATE "${LIBRARY}")
target_link_libraries(upscale PRIVATE ${OpenCV_LIBS} Threads::Threads m)
