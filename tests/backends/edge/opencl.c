/* Stands in for OpenCL. It has a GPU when STANDIN_GPU_DRIVER gives the driver's version. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static int platform, gpu;

int clGetPlatformIDs(uint32_t room, void **platforms, uint32_t *count) {
    *platforms = &platform;
    return 0;
}

int clGetDeviceIDs(void *parent, uint64_t type, uint32_t room, void **devices, uint32_t *count) {
    *devices = &gpu;
    return parent == &platform && type == 4 && getenv("STANDIN_GPU_DRIVER") ? 0 : -1;
}

int clGetDeviceInfo(void *device, uint32_t key, size_t room, char *text, size_t *size) {
    if (device != &gpu) return -33;
    snprintf(text, room, "%s", key == 0x102D ? getenv("STANDIN_GPU_DRIVER") : "Mali");
    return 0;
}
