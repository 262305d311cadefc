/* Reductions over local memory, compiled once for each instruction set. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The adapter has these two lists in the same order. */
typedef enum { UINT8, INT8, INT16, INT32, INT64, FLOAT32, FLOAT64, FLOAT16, BFLOAT16, DTYPE_COUNT } Dtype;
typedef enum { SUM, PROD, MAX, MIN, AVG, OP_COUNT } Op;

typedef struct Kernels Kernels;

typedef struct {
    const Kernels *kernels;
    Dtype dtype;
    Op op;
} Reduction;

/* Return the kernels that this processor can run, from the fastest at index 0, and NULL after the last. */
const Kernels *usable_kernels(size_t index);
const char *kernels_name(const Kernels *kernels);

/* Reduce `count` parts of `bytes` each, in their order. `out` may be one of them. No pointer has to be aligned. */
void fold(Reduction how, char *out, const char *const *parts, int count, size_t bytes);
