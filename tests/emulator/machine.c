/* The instructions of PTX that ptxexpr emits, and the order in which threads run them.

   A step does one instruction for all the active threads. It is named after its opcode, and
   instructions.py has checked its operands' types. Any fault ends the launch. */

#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8, pred;
typedef uint16_t u16, f16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef float f32;
typedef double f64;

/* instructions.py, memory.py and executor.py pack these three, in 64-bit fields. */

typedef struct Instruction {
    void (*step)(const struct Instruction *); /* null until it is decoded */
    u64 detail;                               /* an offset, a lane, a label or a pointer */
    u64 width, count;                         /* of an access's registers, or of a branch's targets */
    struct { s64 number; u64 bits; } operands[5]; /* a register, or -1 and an immediate */
} Instruction;

enum { GLOBAL, HOST, SHARED, LOCAL, CONSTANT };

/* An allocation, or a kernel's array. That has `size` bytes for each thread or block. */
typedef struct {
    u64 base, size;
    u8 *data, *written;
    u64 space;
} Block;

typedef struct {
    const Instruction *code;
    const u8 *arguments;
    const Block *global, *arrays;
    void **registers;         /* each has a value for every thread; null until it is written */
    u32 *waiting_at, *active; /* an index in the code for each thread; room for their numbers */
    u64 *scratch;             /* a word for each thread */
    u64 *issued;              /* how many warps have run each instruction; null to count none */
    u64 end;                  /* of the code */
    u64 global_count, array_count, register_count, blocks, threads;
} Grid;

/* The launch that is running. The caller holds the GIL, so there is one. */
static Grid grid;
static u32 size, at, active_count;
static jmp_buf failure;
const char *fault;

static _Noreturn void fail(const char *message) {
    fault = message;
    longjmp(failure, 1);
}

#define STEP(name) void name(const Instruction *in)
#define EACH_THREAD \
    for (u32 *each = grid.active, *stop = each + active_count, t; each < stop && (t = *each++, 1);)

/* Registers */

typedef struct { const void *values; u32 mask; } Source;
#define READ(type, source) (((const type *)source.values)[t & source.mask])

static Source source(const Instruction *in, int i) {
    if (in->operands[i].number < 0) return (Source){&in->operands[i].bits, 0};
    const void *values = grid.registers[in->operands[i].number];
    if (!values) fail("an instruction reads a register that nothing wrote");
    return (Source){values, ~0u};
}

/* The threads that have not written to a register have garbage there. */
static void *written_register(s64 number, size_t width) {
    void **values = &grid.registers[number];
    return *values ? *values : memset(*values = malloc(size * width), 0xCD, size * width);
}

static void *target(const Instruction *in, int i, size_t width) {
    return written_register(in->operands[i].number, width);
}

/* Arithmetic */

#define TERNARY(name, result, A, B, C, value) \
    STEP(name) { \
        Source first = source(in, 1), second = source(in, 2), third = source(in, 3); \
        result *out = target(in, 0, sizeof *out); \
        EACH_THREAD { \
            A a = READ(A, first); B b = READ(B, second); C c = READ(C, third); \
            out[t] = value; \
        } \
    }
#define BINARY(name, result, A, B, value) TERNARY(name, result, A, B, u8, value)
#define UNARY(name, result, A, value) BINARY(name, result, A, u8, value)

#define MOVES(T) \
    UNARY(mov_##T, T, T, a) \
    TERNARY(selp_##T, T, T, T, pred, c ? a : b)

#define COMPARISONS(T) \
    BINARY(setp_lt_##T, pred, T, T, a < b) \
    BINARY(setp_le_##T, pred, T, T, a <= b) \
    BINARY(setp_ge_##T, pred, T, T, a >= b) \
    BINARY(setp_eq_##T, pred, T, T, a == b) \
    BINARY(setp_ne_##T, pred, T, T, a < b || a > b) \
    BINARY(setp_neu_##T, pred, T, T, a != b)

/* There is no plain `add.f32` or `mul.f32` on purpose: ptxas may fuse those. */
#define REALS(T, f) \
    MOVES(T) COMPARISONS(T) \
    BINARY(add_rn_##T, T, T, T, a + b) \
    BINARY(sub_rn_##T, T, T, T, a - b) \
    BINARY(mul_rn_##T, T, T, T, a * b) \
    BINARY(div_rn_##T, T, T, T, a / b) \
    TERNARY(fma_rn_##T, T, T, T, T, fma##f(a, b, c)) \
    UNARY(sqrt_rn_##T, T, T, sqrt##f(a)) \
    UNARY(neg_##T, T, T, -a) \
    UNARY(abs_##T, T, T, fabs##f(a)) \
    BINARY(copysign_##T, T, T, T, copysign##f(b, a)) \
    UNARY(cvt_rmi_##T##_##T, T, T, floor##f(a)) \
    UNARY(cvt_rpi_##T##_##T, T, T, ceil##f(a)) \
    UNARY(call_1_##T, T, T, ((f64 (*)(f64))in->detail)(a)) \
    BINARY(call_2_##T, T, T, T, ((f64 (*)(f64, f64))in->detail)(a, b))
REALS(f32, f) REALS(f64, )

#define BITWISE(T) \
    BINARY(and_##T, T, T, T, a & b) \
    BINARY(or_##T, T, T, T, a | b) \
    BINARY(xor_##T, T, T, T, a ^ b)
BITWISE(pred) UNARY(not_pred, pred, pred, !a) UNARY(mov_pred, pred, pred, a)

/* The host would trap on a zero divisor, or on the least integer over -1. */
#define IS_MINUS_ONE(x) ((x) < 0 && (x) == -1)
#define INTEGERS(T) \
    MOVES(T) COMPARISONS(T) BITWISE(T) \
    BINARY(add_##T, T, T, T, a + b) \
    BINARY(sub_##T, T, T, T, a - b) \
    BINARY(mul_lo_##T, T, T, T, a * b) \
    TERNARY(mad_lo_##T, T, T, T, T, a * b + c) \
    BINARY(div_##T, T, T, T, !b ? 0 : IS_MINUS_ONE(b) ? -a : a / b) \
    BINARY(rem_##T, T, T, T, !b || IS_MINUS_ONE(b) ? 0 : a % b) \
    BINARY(min_##T, T, T, T, a < b ? a : b) \
    BINARY(max_##T, T, T, T, a > b ? a : b) \
    UNARY(not_##T, T, T, ~a) \
    BINARY(shl_##T, T, T, u32, b < 8 * sizeof a ? (u64)a << b : 0) \
    BINARY(shr_##T, T, T, u32, b < 8 * sizeof a ? a >> b : -(a < 0))
INTEGERS(u32) INTEGERS(s32) INTEGERS(u64) INTEGERS(s64)

TERNARY(mad_wide_u32, u64, u32, u32, u64, (u64)a * b + c)
TERNARY(mad_wide_s32, s64, s32, s32, s64, (s64)a * b + c)
UNARY(cvta_to_global_u64, u64, u64, a)
BINARY(pack, u64, u32, u32, a | (u64)b << 32)

STEP(unpack) {
    Source whole = source(in, 2);
    u32 *low = target(in, 0, 4), *high = target(in, 1, 4);
    EACH_THREAD low[t] = READ(u64, whole), high[t] = READ(u64, whole) >> 32;
}

#define CONVERSIONS(T) \
    UNARY(cvt_u8_##T, u8, T, a) UNARY(cvt_s8_##T, s8, T, a) \
    UNARY(cvt_u16_##T, u16, T, a) UNARY(cvt_s16_##T, s16, T, a) \
    UNARY(cvt_u32_##T, u32, T, a) UNARY(cvt_s32_##T, s32, T, a) \
    UNARY(cvt_u64_##T, u64, T, a) UNARY(cvt_s64_##T, s64, T, a) \
    UNARY(cvt_rn_f32_##T, f32, T, a) UNARY(cvt_rn_f64_##T, f64, T, a)
CONVERSIONS(u8) CONVERSIONS(u16) CONVERSIONS(u32) CONVERSIONS(u64)
CONVERSIONS(s8) CONVERSIONS(s16) CONVERSIONS(s32) CONVERSIONS(s64)

static f64 from_half(f16 bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    f64 x = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    return copysign(exponent < 31 ? x : fraction ? NAN : INFINITY, bits >> 15 ? -1 : 1);
}
UNARY(cvt_f32_f16, f32, f16, from_half(a))
UNARY(cvt_f64_f16, f64, f16, from_half(a))
UNARY(cvt_f64_f32, f64, f32, a)
UNARY(cvt_rn_f32_f64, f32, f64, a)
UNARY(cvt_rzi_s32_f64, s32, f64, fabs(a) < 0x1p31 ? (s32)a : a > 0 ? INT32_MAX : INT32_MIN)
UNARY(cvt_rni_s32_f32, s32, f32, fabsf(a) < 0x1p31f ? (s32)rintf(a) : a > 0 ? INT32_MAX : INT32_MIN)

/* An approximate instruction is played by the exact function, with its last bit set. */
static f64 flushed(f32 x) { return fabsf(x) < FLT_MIN ? copysignf(0, x) : x; }

static f32 roughened(f32 exact) {
    union { f32 real; u32 bits; } x = {flushed(exact)};
    x.bits |= isfinite(x.real) && x.real != 0;
    return x.real;
}
#define APPROXIMATE(name, function) \
    UNARY(name##_approx_ftz_f32, f32, f32, roughened(function(flushed(a))))
APPROXIMATE(rcp, 1 /) APPROXIMATE(sqrt, sqrt) APPROXIMATE(rsqrt, 1 / sqrt)
APPROXIMATE(sin, sin) APPROXIMATE(cos, cos) APPROXIMATE(ex2, exp2) APPROXIMATE(lg2, log2)

/* Memory. An access has its address as operand 0, and its registers after that. */

static void copy(void *to, const void *from, u64 width) {
    if (width == 4) memcpy(to, from, 4);
    else if (width == 8) memcpy(to, from, 8);
    else memcpy(to, from, width);
}

static int holds(const Block *block, u64 address, u64 bytes) {
    return address - block->base < block->size && address - block->base + bytes <= block->size;
}

static const char *const OUTSIDE[] = {
    [GLOBAL] = "an access outside every allocation",
    [SHARED] = "an access outside the shared arrays",
    [LOCAL] = "an access outside the local arrays",
    [CONSTANT] = "an access outside the constant arrays",
};

static const Block *find(u64 space, u64 address, u64 bytes) {
    const Block *blocks = space == GLOBAL ? grid.global : grid.arrays;
    for (u64 i = space == GLOBAL ? grid.global_count : grid.array_count; i--;)
        if (holds(&blocks[i], address, bytes) && (space == GLOBAL || blocks[i].space == space))
            return &blocks[i];
    fail(OUTSIDE[space]);
}

/* Finds the block that thread `t` accesses, given the last thread's, and the offset in its data. */
static inline const Block *locate(
    const Instruction *in, u64 space, const Block *block, Source base, u32 t, u64 *offset
) {
    u64 address = (space == GLOBAL ? READ(u64, base) : READ(u32, base)) + in->detail;
    u64 bytes = in->width * in->count;
    if (!block || !holds(block, address, bytes)) block = find(space, address, bytes);
    u32 owner = space == LOCAL ? t : space == SHARED ? t / (u32)grid.threads : 0;
    *offset = owner * block->size + address - block->base;
    if ((block->base + *offset) & (bytes - 1)) fail("a misaligned access");
    return block;
}

static void check_written(const u8 *flags, u64 bytes) {
    for (u64 i = 0; i < bytes; i++)
        if (!flags[i]) fail("a load reads memory that nothing wrote");
}

static inline void load(const Instruction *in, u64 space) {
    Source base = source(in, 0);
    const Block *block = 0;
    u8 *out[4];
    u64 offset, width = in->width, count = in->count;
    for (u64 i = 0; i < count; i++) out[i] = target(in, 1 + i, width);
    EACH_THREAD {
        block = locate(in, space, block, base, t, &offset);
        check_written(block->written + offset, width * count);
        for (u64 i = 0; i < count; i++)
            copy(out[i] + t * width, block->data + offset + i * width, width);
    }
}

/* Threads may only race to set a flag, or to report a fault to the host. */
static inline void store(const Instruction *in, u64 space) {
    enum { WRITTEN = 1, BY_THIS_STORE };
    Source base = source(in, 0), values[4];
    const Block *block = 0, *last;
    u64 width = in->width, count = in->count, bytes = width * count;
    int raced = 0, is_flag = bytes == 1;
    for (u64 i = 0; i < count; i++) values[i] = source(in, 1 + i);
    EACH_THREAD {
        block = locate(in, space, last = block, base, t, &grid.scratch[t]);
        if (last && last != block) fail("one store goes to two blocks");
        u8 *to = block->data + grid.scratch[t], *flag = block->written + grid.scratch[t];
        for (u64 i = 0; i < count; i++)
            copy(to + i * width, (u8 *)values[i].values + (t & values[i].mask) * width, width);
        raced |= *flag == BY_THIS_STORE, is_flag &= *to == 1;
        *flag = BY_THIS_STORE;
    }
    EACH_THREAD memset(block->written + grid.scratch[t], WRITTEN, bytes);
    if (raced && !is_flag && !(block->space == HOST && block->size == bytes))
        fail("two threads store to one address");
}

STEP(ld_global) { load(in, GLOBAL); }
STEP(st_global) { store(in, GLOBAL); }
STEP(ld_shared) { load(in, SHARED); }
STEP(st_shared) { store(in, SHARED); }
STEP(ld_local) { load(in, LOCAL); }
STEP(st_local) { store(in, LOCAL); }
STEP(ld_const) { load(in, CONSTANT); }

STEP(ld_param) {
    u8 *out = target(in, 0, in->width);
    EACH_THREAD copy(out + t * in->width, grid.arguments + in->detail, in->width);
}

/* The threads go from the last, as a GPU's may. An `atom` gives the old value to operand 2. */
#define ATOMIC(name, T, value) \
    STEP(name##_##T) { \
        Source base = source(in, 0), given = source(in, 1); \
        T *out = in->operands[2].number < 0 ? (T *)grid.scratch : target(in, 2, sizeof(T)); \
        const Block *block = 0; \
        for (u64 i = active_count, offset; i--;) { \
            u32 t = grid.active[i]; \
            block = locate(in, GLOBAL, block, base, t, &offset); \
            check_written(block->written + offset, sizeof(T)); \
            T *cell = (T *)(block->data + offset), old = *cell, x = READ(T, given); \
            *cell = value, out[t] = old; \
        } \
    }
#define ATOMICS(T) \
    ATOMIC(atomic_add, T, old + x) \
    ATOMIC(atomic_max, T, old > x ? old : x) \
    ATOMIC(atomic_inc, T, old < x ? old + 1 : 0)
ATOMICS(u32) ATOMICS(s32) ATOMICS(u64) ATOMICS(s64) ATOMIC(atomic_add, f64, old + x)

/* Warps */

STEP(bar_warp_sync) {
    for (u32 i = 0, *active = grid.active; i < active_count; i += 32)
        if (active_count % 32 || active[i] % 32 || active[i + 31] != active[i] + 31)
            fail("a shuffle or a barrier without its whole warp");
}

#define ACROSS_WARP(name, T, value) \
    STEP(name) { \
        bar_warp_sync(in); \
        Source given = source(in, 1); \
        T *out = target(in, 0, sizeof(T)), *x = (T *)grid.scratch; \
        EACH_THREAD x[t] = READ(T, given); \
        EACH_THREAD out[t] = value; \
    }
ACROSS_WARP(shfl_sync_bfly_u32, u32, x[t ^ in->detail])
ACROSS_WARP(shfl_sync_idx_u32, u32, x[t - t % 32 + in->detail])
ACROSS_WARP(vote_sync_any_pred, pred, memcmp(x + t - t % 32, (pred[32]){0}, 32) != 0)

/* Control. When a step begins, `at` is already the next instruction. */

static void leave_waiting(void) {
    at = grid.end, active_count = 0;
}

STEP(nothing) {}
STEP(trap) { fail("the kernel trapped"); }
STEP(bra) { at = in->detail; }

/* Operand 1 is the value of the predicate for which a thread jumps. */
STEP(bra_if) {
    Source flag = source(in, 0);
    u32 jumping = 0;
    EACH_THREAD {
        int jumps = !!READ(pred, flag) == in->operands[1].bits;
        grid.waiting_at[t] = jumps ? in->detail : at, jumping += jumps;
    }
    if (jumping == active_count) at = in->detail;
    else if (jumping) leave_waiting();
}

STEP(brx_idx_uni) {
    Source index = source(in, 0);
    u32 warp = ~0u, last = 0;
    EACH_THREAD {
        u32 own = READ(u32, index);
        if (own >= in->count) fail("an index beyond the branch's targets");
        if (t / 32 == warp && own != last) fail("a warp diverges at a uniform branch");
        grid.waiting_at[t] = ((const u32 *)in->detail)[own], warp = t / 32, last = own;
    }
    leave_waiting();
}

/* Makes active the threads that are furthest behind, and returns where the next ones wait. */
static u32 schedule(void) {
    u32 first = grid.end, second = grid.end, count = 0;
    for (u32 t = 0; t < size; t++) {
        u32 own = grid.waiting_at[t];
        if (own < first) second = first, first = own, count = 0;
        if (own == first) grid.active[count++] = t;
        else if (own < second) second = own;
    }
    at = first, active_count = count;
    return second;
}

static void count_warps(void) {
    u32 last = ~0u;
    EACH_THREAD grid.issued[at] += t / 32 != last, last = t / 32;
}

static void set_special_registers(void) {
    for (u32 t = 0; t < size; t++) {
        u32 values[] = {t % grid.threads, t / grid.threads, 0, grid.threads, grid.blocks};
        for (int i = 0; i < 5; i++) ((u32 *)written_register(i, 4))[t] = values[i];
    }
}

/* Returns the index of the next instruction: the end, or one that is not decoded, or any now and
   then so that Python sees its signals. Call it again to go on. Returns -1 after a fault. */
s64 run(const Grid *launch) {
    grid = *launch, size = grid.blocks * grid.threads;
    if (setjmp(failure)) return -1;
    if (!grid.registers[0]) set_special_registers();
    for (u32 steps = 0, others; others = schedule(), at < grid.end;) {
        while (at < others && grid.code[at].step && ++steps < 1 << 20) {
            if (grid.issued) count_warps();
            const Instruction *in = &grid.code[at++];
            in->step(in);
        }
        EACH_THREAD grid.waiting_at[t] = at;
        if (at < others) break;
    }
    return at;
}

void free_registers(const Grid *launch) {
    for (u64 i = 0; i < launch->register_count; i++) free(launch->registers[i]);
}
