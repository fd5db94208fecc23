// Multiply-adds on eight independent values, so that a core never waits for a result.
//
// The host defines T (a scalar or vector type), ROUNDS, STARTS and one of FLOATS, INTEGERS and
// DOT_PRODUCTS. It repeats the sums in whole numbers (src/bench/arithmetic.rs), and every
// result must match to the bit. The factors come from memory, so no compiler can fold the loop.

#ifdef FP64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef FP16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif

// A round makes two multiply-adds on each of x and y.
#if defined(FLOATS)
// With a = -1 and c = b + 1, a round adds 1, which is exact even in half precision.
#define ROUND(x, y) x = x * a + b; y = y * a + b; x = x * a + c; y = y * a + c;
#elif defined(INTEGERS)
// Integer sums may be regrouped, so a constant factor would let two steps become one.
#define ROUND(x, y) x = x * y + b; y = y * x + a; x = x * y + b; y = y * x + a;
#elif defined(DOT_PRODUCTS)
// Four bytes times four bytes, added to a word: one instruction on most GPUs.
uint dot_bytes(uint p, uint q, uint sum) {
#if defined(__NV_CL_C_VERSION)
    uint result;
    __asm__("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(p), "r"(q), "r"(sum));
    return result;
#elif defined(__AMDGCN__)
    return __builtin_amdgcn_udot4(p, q, sum, false);
#else
    const uint4 products = convert_uint4(as_uchar4(p)) * convert_uint4(as_uchar4(q));
    return sum + products.x + products.y + products.z + products.w;
#endif
}
#define HALF_ROUND(x, y) x = dot_bytes(x, y, x); y = dot_bytes(y, x, y);
#define ROUND(x, y) HALF_ROUND(x, y) HALF_ROUND(x, y)
#endif

#define ROUND_OF_ALL ROUND(x0, y0) ROUND(x1, y1) ROUND(x2, y2) ROUND(x3, y3)

// `inputs` holds STARTS sets of eleven values.
kernel void multiply_add(global const T *inputs, global T *results) {
    global const T *own = inputs + get_global_id(0) % STARTS * 11;
    const T a = inputs[0], b = inputs[1], c = inputs[2];
    T x0 = own[3], y0 = own[4], x1 = own[5], y1 = own[6];
    T x2 = own[7], y2 = own[8], x3 = own[9], y3 = own[10];
    // Five rounds at a time, so that counting them costs little.
    for (int done = 0; done < ROUNDS; done += 5) {
        ROUND_OF_ALL ROUND_OF_ALL ROUND_OF_ALL ROUND_OF_ALL ROUND_OF_ALL
    }
    results[get_global_id(0)] = (x0 - y0) + (x1 - y1) + (x2 - y2) + (x3 + y3);
}
