// Writes a buffer, and reads it, with each work-item taking TURNS vectors of WIDTH words.
//
// The host defines WIDTH, TURNS, GROUP (the size of a work-group), FACTOR and MISALIGNED (0 or 1).
// Word i holds i * FACTOR + seed, which src/bench/memory.rs checks.

#if WIDTH == 1
typedef uint T;
#define LANES 0u
#define TOTAL(v) (v)
#elif WIDTH == 4
typedef uint4 T;
#define LANES (uint4)(0, 1, 2, 3)
#define TOTAL(v) (v.x + v.y + v.z + v.w)
#elif WIDTH == 16
typedef uint16 T;
#define LANES (uint16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
uint total_of_four(uint4 v) { return v.x + v.y + v.z + v.w; }
#define TOTAL(v) total_of_four(v.s0123 + v.s4567 + v.s89ab + v.scdef)
#endif

#if MISALIGNED
// Each work-item has a stretch of its own, so neighbours are TURNS vectors apart.
#define FIRST (get_global_id(0) * TURNS)
#define STRIDE 1
#else
// At each turn, neighbouring work-items take neighbouring vectors.
#define FIRST (get_group_id(0) * (GROUP * TURNS) + get_local_id(0))
#define STRIDE GROUP
#endif

kernel void write_words(global T *words, global const uint *seed) {
    const size_t first = FIRST;
    const T start = ((uint)first * WIDTH + LANES) * FACTOR + *seed;
#pragma unroll
    for (uint turn = 0; turn < TURNS; turn++) {
        words[first + turn * STRIDE] = start + turn * STRIDE * WIDTH * FACTOR;
    }
}

kernel void read_words(global const T *words, global uint *sums) {
    const size_t first = FIRST;
    T sum = 0;
#pragma unroll
    for (uint turn = 0; turn < TURNS; turn++) {
        sum += words[first + turn * STRIDE];
    }
    sums[get_global_id(0)] = TOTAL(sum);
}
