# peak.py builds this when it needs it.
add_executable(weft_peak EXCLUDE_FROM_ALL peak.cpp)
target_compile_options(weft_peak PRIVATE -O2 -march=native -ffp-contract=fast)
target_link_libraries(weft_peak PRIVATE Threads::Threads)

foreach(name IN ITEMS composite_backward fashion_step)
  add_executable(weft_${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(weft_${name} PRIVATE weft::weft)
endforeach()

add_executable(weft_micro_kernels EXCLUDE_FROM_ALL micro_kernels.cpp)
target_link_libraries(weft_micro_kernels PRIVATE weft_internals)
