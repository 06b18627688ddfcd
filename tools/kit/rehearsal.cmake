# A rehearsal compiles llama.cpp without optimisation, which ggml's kernels could not bear.
add_compile_options(-O1)
