if (GGML_CUDA_GEFORCE)
    # sm_86's code in sm_90's instructions, to test and time on Hopper what GeForce cards run. It runs on no other GPU.
    set_target_properties(ggml-cuda PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(ggml-cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_86,code=sm_90>)
elseif (CUDAToolkit_VERSION VERSION_GREATER_EQUAL "12.0" AND NOT CMAKE_CUDA_ARCHITECTURES MATCHES "90a" AND
        CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(90(-real|-virtual)?|all|all-major)(;|$)")
    # Warpgroup MMAs exist for the target sm_90a alone. A build for Hopper gets it too, for the files that use them.
    file(GLOB HOPPER_SOURCES "tree/matmul/hopper/batch.cu" "tree/matmul/hopper/wide.cu" "tree/attn/*.cu")
    set_source_files_properties(${HOPPER_SOURCES} PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
endif()
