#include "kernels.h"

#include <string.h>

/* Several parts are folded in blocks of this size, which stay in the first-level cache. */
#define BLOCK_BYTES 4096

typedef void (*Combine)(void *out, const void *a, const void *b, size_t bytes);
typedef void (*Divide)(void *values, int divisor, size_t bytes);
typedef void (*Convert)(void *out, const void *values, size_t count);

struct Kernels {
    const char *name;
    Combine combine[FLOAT64 + 1][MIN + 1];
    Divide divide[FLOAT64 + 1];
    Convert widen[DTYPE_COUNT], narrow[DTYPE_COUNT];
};

#define LOOSE __attribute__((aligned(1), may_alias))
typedef uint8_t u8;
typedef int8_t i8;
typedef uint16_t LOOSE u16;
typedef int16_t LOOSE i16;
typedef uint32_t LOOSE u32;
typedef int32_t LOOSE i32;
typedef uint64_t LOOSE u64;
typedef int64_t LOOSE i64;
typedef float LOOSE f32;
typedef double LOOSE f64;

#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t bits_of(float value) { return (union { float value; uint32_t bits; }){.value = value}.bits; }
INLINE float float_of(uint32_t bits) { return (union { uint32_t bits; float value; }){.bits = bits}.value; }

INLINE float from_bfloat16(uint32_t half) { return float_of(half << 16); }

INLINE uint32_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE float from_float16(uint32_t half) {
    uint32_t size = half & 0x7fff;
    uint32_t bits = size >= 0x7c00 ? size << 13 | 0x7f800000
                    : size >= 0x400 ? (size << 13) + ((127u - 15) << 23)
                                    : bits_of((float)(int32_t)size * 0x1p-24f);
    return float_of(bits | (half & 0x8000) << 16);
}

INLINE uint32_t to_float16(float value) {
    uint32_t size = bits_of(value) & 0x7fffffff;
    /* Floats next to 0.5 are 2^-24 apart, like subnormal halves, so that addition does their rounding. */
    uint32_t half = size > 0x7f800000 ? 0x7e00
                    : size >= bits_of(65520.0f) ? 0x7c00
                    : size >= bits_of(0x1p-14f) ? (size - ((127u - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13
                                                : bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    return half | (bits_of(value) >> 16 & 0x8000);
}

#define SET portable
#define TARGET
#include "kernels_for_one_set.h"

#ifdef __x86_64__
#include <immintrin.h>
#define HAS_F16C /* Every processor with AVX2 has F16C. */
#define TO_NEAREST _MM_FROUND_TO_NEAREST_INT

#define SET avx2
#define TARGET __attribute__((target("avx2,f16c")))
#include "kernels_for_one_set.h"

#define SET avx512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c")))
#include "kernels_for_one_set.h"
#endif

const Kernels *usable_kernels(size_t index) {
    const Kernels *usable[3];
    size_t count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        usable[count++] = &kernels_avx512;
    if (__builtin_cpu_supports("avx2")) usable[count++] = &kernels_avx2;
#endif
    usable[count++] = &kernels_portable;
    return index < count ? usable[index] : NULL;
}

const char *kernels_name(const Kernels *kernels) { return kernels->name; }

static void fold_halves(Reduction how, char *out, const char *const *parts, int count, size_t bytes) {
    const Kernels *kernels = how.kernels;
    _Alignas(64) float total[BLOCK_BYTES / 4], next[BLOCK_BYTES / 4];
    for (size_t at = 0; at < bytes; at += BLOCK_BYTES / 2) {
        size_t length = (bytes - at < BLOCK_BYTES / 2 ? bytes - at : BLOCK_BYTES / 2) / 2;
        for (int part = 0; part < count; part++) {
            float *wide = part ? next : total;
            kernels->widen[how.dtype](wide, parts[part] + at, length);
            /* Divide first: bfloat16 has float32's range, so the float32 sum could overflow. */
            if (how.op == AVG) kernels->divide[FLOAT32](wide, count, 4 * length);
            if (part) kernels->combine[FLOAT32][how.op == AVG ? SUM : how.op](total, total, next, 4 * length);
        }
        kernels->narrow[how.dtype](out + at, total, length);
    }
}

static void fold_others(Reduction how, char *out, const char *const *parts, int count, size_t bytes) {
    Combine combine = how.kernels->combine[how.dtype][how.op == AVG ? SUM : how.op];
    _Alignas(64) char total[BLOCK_BYTES];
    for (size_t at = 0; at < bytes; at += BLOCK_BYTES) {
        size_t length = bytes - at < BLOCK_BYTES ? bytes - at : BLOCK_BYTES;
        for (int part = 1; part < count; part++)
            combine(part == count - 1 ? out + at : total, part == 1 ? parts[0] + at : total, parts[part] + at, length);
        if (how.op == AVG) how.kernels->divide[how.dtype](out + at, count, length);
    }
}

void fold(Reduction how, char *out, const char *const *parts, int count, size_t bytes) {
    if (count > 1)
        (how.dtype >= FLOAT16 ? fold_halves : fold_others)(how, out, parts, count, bytes);
    else if (out != parts[0])
        memcpy(out, parts[0], bytes);
}
