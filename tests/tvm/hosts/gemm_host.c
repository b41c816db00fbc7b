/* A runtime that knows only DLTensor and two function pointers. */
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

typedef struct {
    int (*gemm)(const DLTensor *, const DLTensor *, DLTensor *, int, int, double, double, void *);
    const char *(*last_error)(void);
    int transa, interrupt, status;
    float c[8];
    char message[512];
} Job;

/* c = 2 op(a) b + c, where a is 3x2, column-major and one element into its buffer. */
void *run(void *argument) {
    Job *job = argument;
    float a[] = {-1, 1, 2, 3, 4, 5, 6}, b[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
    int64_t a_shape[] = {3, 2}, a_strides[] = {1, 3}, b_shape[] = {3, 4}, c_shape[] = {2, 4};
    DLTensor x = {a, 1, 0, 2, 2, 32, 1, a_shape, a_strides, sizeof(float)};
    DLTensor y = {b, 1, 0, 2, 2, 32, 1, b_shape, NULL, 0};
    DLTensor z = {job->c, 1, 0, 2, 2, 32, 1, c_shape, NULL, 0};
    if (job->interrupt) raise(SIGINT);
    job->status = job->gemm(&x, &y, &z, job->transa, 0, 2.0, 1.0, NULL);
    snprintf(job->message, sizeof job->message, "%s", job->last_error());
    return NULL;
}

void run_in_a_thread(Job *job) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, job) == 0) pthread_join(thread, NULL);
}
