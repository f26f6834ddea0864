/* Stands for any C library that keeps its data on the GPU. */
#include <cuda_runtime_api.h>
#include <stdlib.h>

/* 0, 1, 2, ... in device memory, or NULL if there is none to be had. */
float *readings_new(size_t count) {
    float *host = malloc(count * sizeof *host), *device = NULL;
    if (host && cudaMalloc((void **)&device, count * sizeof *host) == cudaSuccess) {
        for (size_t i = 0; i < count; i++) host[i] = (float)i;
        cudaMemcpy(device, host, count * sizeof *host, cudaMemcpyHostToDevice);
    }
    free(host);
    return device;
}

void readings_free(float *device) { cudaFree(device); }
