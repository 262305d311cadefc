/* Plain loops that the compiler vectorises. kernels.c includes this once for each SET, with its TARGET attribute. */

#define JOINED(name, set) name##_##set
#define WITH(name, set) JOINED(name, set)
#define OWN(name) WITH(name, SET)
#define QUOTED(word) #word
#define TEXT(word) QUOTED(word)
/* An output may be one of the inputs, but never overlaps it otherwise. */
#define EACH(i, count) _Pragma("omp simd") for (size_t i = 0; i < (count); i++)

#define COMBINE(name, type, result)                                                                       \
    TARGET static void OWN(name##_##type)(void *out, const void *left, const void *right, size_t bytes) { \
        EACH(i, bytes / sizeof(type)) {                                                                   \
            type a = ((const type *)left)[i], b = ((const type *)right)[i];                               \
            ((type *)out)[i] = (type)(result);                                                            \
        }                                                                                                 \
    }
/* Integers are added and multiplied without a sign, so that they wrap. `1u *` keeps C from promoting them to int. */
#define ARITHMETIC(type) COMBINE(sum, type, a + b) COMBINE(prod, type, 1u * a * b)
#define INTEGER_ORDER(type) COMBINE(max, type, a > b ? a : b) COMBINE(min, type, a < b ? a : b)
/* A NaN on either side wins. */
#define FLOAT_ORDER(type) \
    COMBINE(max, type, ((a > b) | (a != a)) ? a : b) COMBINE(min, type, ((a < b) | (a != a)) ? a : b)
#define DIVIDE(type)                                                                 \
    TARGET static void OWN(divide_##type)(void *values, int divisor, size_t bytes) { \
        EACH(i, bytes / sizeof(type)) ((type *)values)[i] /= (type)divisor;          \
    }
#define CONVERT(name, from, to)                                                 \
    TARGET static void OWN(name)(void *out, const void *values, size_t count) { \
        EACH(i, count) ((to *)out)[i] = (to)name(((const from *)values)[i]);    \
    }

ARITHMETIC(u8) ARITHMETIC(u16) ARITHMETIC(u32) ARITHMETIC(u64) ARITHMETIC(f32) ARITHMETIC(f64)
INTEGER_ORDER(u8) INTEGER_ORDER(i8) INTEGER_ORDER(i16) INTEGER_ORDER(i32) INTEGER_ORDER(i64)
FLOAT_ORDER(f32) FLOAT_ORDER(f64)
DIVIDE(f32) DIVIDE(f64)
CONVERT(from_bfloat16, u16, f32) CONVERT(to_bfloat16, f32, u16)

#ifdef HAS_F16C
TARGET static void OWN(from_float16)(void *out, const void *values, size_t count) {
    const u16 *halves = values;
    f32 *floats = out;
    for (; count >= 8; count -= 8, halves += 8, floats += 8)
        _mm256_storeu_ps((void *)floats, _mm256_cvtph_ps(_mm_loadu_si128((const void *)halves)));
    from_float16_portable(floats, halves, count);
}

TARGET static void OWN(to_float16)(void *out, const void *values, size_t count) {
    const f32 *floats = values;
    u16 *halves = out;
    for (; count >= 8; count -= 8, halves += 8, floats += 8)
        _mm_storeu_si128((void *)halves, _mm256_cvtps_ph(_mm256_loadu_ps((const void *)floats), TO_NEAREST));
    to_float16_portable(halves, floats, count);
}
#else
CONVERT(from_float16, u16, f32) CONVERT(to_float16, f32, u16)
#endif

#define OPS(wrapping, ordered) {OWN(sum_##wrapping), OWN(prod_##wrapping), OWN(max_##ordered), OWN(min_##ordered)}

static const Kernels OWN(kernels) = {
    .name = TEXT(SET),
    .combine = {[UINT8] = OPS(u8, u8), [INT8] = OPS(u8, i8), [INT16] = OPS(u16, i16), [INT32] = OPS(u32, i32),
                [INT64] = OPS(u64, i64), [FLOAT32] = OPS(f32, f32), [FLOAT64] = OPS(f64, f64)},
    .divide = {[FLOAT32] = OWN(divide_f32), [FLOAT64] = OWN(divide_f64)},
    .widen = {[FLOAT16] = OWN(from_float16), [BFLOAT16] = OWN(from_bfloat16)},
    .narrow = {[FLOAT16] = OWN(to_float16), [BFLOAT16] = OWN(to_bfloat16)},
};

#undef SET
#undef TARGET
