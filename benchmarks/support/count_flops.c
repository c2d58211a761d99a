// Stands in front of OpenBLAS's matrix product, and adds up the arithmetic that is asked of it.
#include <dlfcn.h>

#define PARAMETERS                                                                       \
    int layout, int transpose_a, int transpose_b, int rows, int columns, int inner,      \
        float alpha, const float *a, int stride_a, const float *b, int stride_b,         \
        float beta, float *c, int stride_c

long long counted_flops;
static void (*product)(PARAMETERS);

void cblas_sgemm(PARAMETERS) {
    if (!product) product = dlsym(dlopen("libopenblas.so.0", RTLD_LAZY), __func__);
    __atomic_fetch_add(&counted_flops, 2LL * rows * columns * inner, __ATOMIC_RELAXED);
    product(layout, transpose_a, transpose_b, rows, columns, inner, alpha, a, stride_a, b,
            stride_b, beta, c, stride_c);
}
