# Compiles the shaders of this folder into arrays of words, which launch.cpp includes.

file(GLOB TREE_SOURCES CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/*.cpp" "${CMAKE_CURRENT_LIST_DIR}/*.h")
file(GLOB TREE_SHADERS CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/shaders/*")
target_sources(ggml-vulkan PRIVATE ${TREE_SOURCES})

function(tree_shader name source)
    set(output "${CMAKE_CURRENT_BINARY_DIR}/tree-${name}.inc")
    add_custom_command(
        OUTPUT  "${output}"
        COMMAND "${Vulkan_GLSLC_EXECUTABLE}" -O -mfmt=c --target-env=vulkan1.2 ${ARGN}
                "${CMAKE_CURRENT_LIST_DIR}/shaders/${source}.comp" -o "${output}"
        DEPENDS ${TREE_SHADERS}
        VERBATIM)
    target_sources(ggml-vulkan PRIVATE "${output}")
endfunction()

foreach (name round product-float product-coopmat product-join deltanet-heads deltanet-tree deltanet-commit attn-join gather top-logits)
    tree_shader(${name} ${name})
endforeach()

# With a compiler that lacks an extension, no device is found to have it, and that variant is never run.
tree_shader(product-dot     product-int  -DHAS_DOT=$<BOOL:${GGML_VULKAN_INTEGER_DOT_GLSLC_SUPPORT}>)
tree_shader(product-no-dot  product-int  -DHAS_DOT=0)
tree_shader(attn-coopmat    attn-strands -DHAS_COOPMAT=$<BOOL:${GGML_VULKAN_COOPMAT_GLSLC_SUPPORT}>)
tree_shader(attn-no-coopmat attn-strands -DHAS_COOPMAT=0)
