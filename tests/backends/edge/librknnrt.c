/* Stands in for Rockchip's library. It unpacks each call's structures as a C compiler lays them out, and
 * sends the call to npu.py as a line of text and a payload. The reply is a status line and a body. */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    uint32_t index, rank, shape[16];
    char name[256];
    uint32_t elements, size;
    int layout, type, quantisation;
    int8_t fraction_length;
    int32_t zero_point;
    float scale;
    uint32_t width_stride, size_with_stride;
    uint8_t pass_through;
    uint32_t height_stride;
} attributes;

typedef struct {
    uint32_t index, count;
    int layout;
    char name[256];
    uint32_t shapes[512][16], rank;
} shape_list;

typedef struct {
    uint32_t index;
    void *buffer;
    uint32_t size;
    uint8_t pass_through;
    int type, layout;
} input;

typedef struct {
    uint8_t want_float, preallocated;
    uint32_t index;
    void *buffer;
    uint32_t size;
} output;

/* The sizes in version 2.3.2 of the real header. */
_Static_assert(sizeof(attributes) == 376 && sizeof(shape_list) == 33040, "queries");
_Static_assert(sizeof(input) == 32 && sizeof(output) == 24, "buffers");

enum { INVALID_PARAMETER = -5 };

static __thread char body[1 << 16];
static __thread size_t body_size;

static int call(const void *payload, size_t size, const char *format, ...) {
    struct sockaddr_in address = {AF_INET, htons(atoi(getenv("STANDIN_NPU_PORT"))), {htonl(INADDR_LOOPBACK)}};
    int status = -1, link = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(link, (struct sockaddr *)&address, sizeof address)) return close(link), -3;
    va_list arguments;
    va_start(arguments, format);
    vdprintf(link, format, arguments);
    va_end(arguments);
    if (write(link, "\n", 1) < 0 || write(link, payload, size) < 0) abort();
    shutdown(link, SHUT_WR);
    FILE *reply = fdopen(link, "r");
    if (fscanf(reply, "%d%*c", &status) != 1) status = -1;
    body_size = fread(body, 1, sizeof body - 1, reply);
    body[body_size] = 0;
    fclose(reply);
    return status;
}

static void numbers(char **text, uint32_t *into, uint32_t count) {
    while (count--) *into++ = strtoul(*text, text, 10);
}

int rknn_init(uint64_t *context, const char *path, uint32_t size, uint32_t flags, void *extension) {
    if (size || extension) return INVALID_PARAMETER;
    int status = call(path, strlen(path), "init %u", flags);
    *context = strtoull(body, NULL, 10);
    return status;
}

int rknn_dup_context(uint64_t *original, uint64_t *duplicate) {
    int status = call("", 0, "dup_context %" PRIu64, *original);
    *duplicate = strtoull(body, NULL, 10);
    return status;
}

int rknn_destroy(uint64_t context) { return call("", 0, "destroy %" PRIu64, context); }

int rknn_set_core_mask(uint64_t context, int mask) {
    return call("", 0, "set_core_mask %" PRIu64 " %d", context, mask);
}

int rknn_query(uint64_t context, int query, void *answer, uint32_t size) {
    uint32_t sizes[] = {[0] = 8, [1] = sizeof(attributes), [5] = 512, [7] = 1024, [13] = sizeof(shape_list)};
    if (query > 13 || size != sizes[query]) return INVALID_PARAMETER;
    int status = call("", 0, "query %" PRIu64 " %d %u", context, query, *(uint32_t *)answer);
    char *text = body;
    if (status) return status;
    if (query == 0) {
        numbers(&text, answer, 2);
    } else if (query == 1) {
        attributes *found = answer;
        int used;
        sscanf(text, "%255s %d %d %u%n", found->name, &found->layout, &found->type, &found->rank, &used);
        text += used;
        numbers(&text, found->shape, found->rank);
    } else if (query == 5 || query == 7) {
        strncpy(answer, body, size);
    } else {
        shape_list *found = answer;
        numbers(&text, (uint32_t *)&found->layout, 1);
        numbers(&text, &found->count, 1);
        numbers(&text, &found->rank, 1);
        for (uint32_t i = 0; i < found->count; i++) numbers(&text, found->shapes[i], found->rank);
    }
    return 0;
}

int rknn_set_input_shapes(uint64_t context, uint32_t count, attributes *chosen) {
    int status = 0;
    for (; count-- && !status; chosen++) {
        status = call(chosen->shape, 4 * chosen->rank, "set_input_shapes %" PRIu64 " %u %d", context,
                      chosen->index, chosen->layout);
    }
    return status;
}

int rknn_inputs_set(uint64_t context, uint32_t count, input *given) {
    int status = 0;
    for (; count-- && !status; given++) {
        status = call(given->buffer, given->size, "inputs_set %" PRIu64 " %u %d %d %d", context, given->index,
                      given->type, given->layout, given->pass_through);
    }
    return status;
}

int rknn_run(uint64_t context, void *extension) { return call("", 0, "run %" PRIu64, context); }

int rknn_outputs_get(uint64_t context, uint32_t count, output *wanted, void *extension) {
    if (count != 1 || wanted->index || wanted->preallocated || !wanted->want_float) return INVALID_PARAMETER;
    int status = call("", 0, "outputs_get %" PRIu64, context);
    if (status) return status;
    wanted->size = body_size;
    wanted->buffer = memcpy(malloc(body_size), body, body_size);
    return 0;
}

int rknn_outputs_release(uint64_t context, uint32_t count, output *given) {
    memset(given->buffer, 0xff, given->size); /* A caller that kept the pointer now reads NaN. */
    free(given->buffer);
    return call("", 0, "outputs_release %" PRIu64, context);
}
