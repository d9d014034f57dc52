# Warpgroup MMAs exist for the target sm_90a alone. A build for Hopper gets it too, for the files that use them.
if (CUDAToolkit_VERSION VERSION_GREATER_EQUAL "12.0" AND NOT CMAKE_CUDA_ARCHITECTURES MATCHES "90a" AND
    CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(90(-real|-virtual)?|all|all-major)(;|$)")
    file(GLOB HOPPER_SOURCES "tree/matmul/hopper/batch.cu" "tree/matmul/hopper/wide.cu" "tree/attn/*.cu")
    set_source_files_properties(${HOPPER_SOURCES} PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
endif()
