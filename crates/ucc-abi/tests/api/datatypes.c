/* Every datatype with every operation, and generic datatypes. */
#include "harness.h"

#include <complex.h>

enum kind { INTEGER, REAL, COMPLEX };
typedef long double complex number;

/* The two 16-bit formats hold the tests' small positive numbers exactly, or round them by one place. */
static uint16_t to_half(float value, bool is_bfloat) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return is_bfloat ? bits >> 16 : value ? (bits >> 13) - (112 << 10) : 0;
}

static float from_half(uint16_t half, bool is_bfloat) {
    uint32_t bits = is_bfloat ? (uint32_t)half << 16 : half ? (half + (112u << 10)) << 13 : 0;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

#define NATIVE_TYPES(X) \
    X(INT8, int8_t) X(INT16, int16_t) X(INT32, int32_t) X(INT64, int64_t) X(INT128, __int128) \
    X(UINT8, uint8_t) X(UINT16, uint16_t) X(UINT32, uint32_t) X(UINT64, uint64_t) X(UINT128, unsigned __int128) \
    X(FLOAT32, float) X(FLOAT64, double) X(FLOAT128, long double) \
    X(FLOAT32_COMPLEX, float complex) X(FLOAT64_COMPLEX, double complex) X(FLOAT128_COMPLEX, number)

static void store(ucc_datatype_t datatype, void *buffer, int i, number value) {
#define STORE(name, type) if (datatype == UCC_DT_##name) return (void)(((type *)buffer)[i] = value);
    NATIVE_TYPES(STORE)
    ((uint16_t *)buffer)[i] = to_half(value, datatype == UCC_DT_BFLOAT16);
}

static number load(ucc_datatype_t datatype, const void *buffer, int i) {
#define LOAD(name, type) if (datatype == UCC_DT_##name) return ((type *)buffer)[i];
    NATIVE_TYPES(LOAD)
    return from_half(((uint16_t *)buffer)[i], datatype == UCC_DT_BFLOAT16);
}

/* Small enough that no product overflows, and negative for some ranks of the signed integers. */
static number input(ucc_datatype_t datatype, enum kind kind, int from, int i) {
    int value = (i >> from) % 4 % (from < 2 ? 4 : 2) + (i % 2);
    if (datatype <= UCC_DT_INT128 && from == 1) value = -value;
    return kind == COMPLEX ? value + I * (from % 2) : value;
}

static number apply(ucc_reduction_op_t op, number a, number b) {
    long x = creall(a), y = creall(b);
    switch (op) {
    case UCC_OP_PROD: return a * b;
    case UCC_OP_MAX: return x > y ? x : y;
    case UCC_OP_MIN: return x < y ? x : y;
    case UCC_OP_LAND: return x && y;
    case UCC_OP_LOR: return x || y;
    case UCC_OP_LXOR: return !x != !y;
    case UCC_OP_BAND: return x & y;
    case UCC_OP_BOR: return x | y;
    case UCC_OP_BXOR: return x ^ y;
    default: return a + b;
    }
}

static bool has_meaning(ucc_datatype_t datatype, enum kind kind, ucc_reduction_op_t op) {
#ifndef __x86_64__
    if (datatype == UCC_DT_FLOAT128 || datatype == UCC_DT_FLOAT128_COMPLEX) return false;
#endif
    (void)datatype;
    if (op == UCC_OP_MAXLOC || op == UCC_OP_MINLOC) return false;
    return kind == INTEGER || op == UCC_OP_AVG || op <= (kind == REAL ? UCC_OP_MIN : UCC_OP_PROD);
}

static void check_reduction(ucc_datatype_t datatype, ucc_reduction_op_t op) {
    enum { COUNT = 50 };
    enum kind kind = datatype <= UCC_DT_UINT128 ? INTEGER : datatype <= UCC_DT_FLOAT128 ? REAL : COMPLEX;
    number mine[COUNT], result[COUNT];
    snprintf(doing, sizeof doing, "for datatype %d and operation %d", (int)(datatype >> 3), op);
    for (int i = 0; i < COUNT; i++) store(datatype, mine, i, input(datatype, kind, rank, i));
    ucc_coll_args_t args = args_for(UCC_COLL_TYPE_ALLREDUCE);
    args.src.info = args.dst.info = (ucc_coll_buffer_info_t){mine, COUNT, datatype, UCC_MEMORY_TYPE_HOST};
    args.dst.info.buffer = result, args.op = op;
    if (!has_meaning(datatype, kind, op)) return EXPECT(run(args, world) == UCC_ERR_NOT_SUPPORTED);
    OK(run(args, world));
    for (int i = 0; i < COUNT; i++) {
        number wanted = input(datatype, kind, 0, i);
        for (int from = 1; from < size; from++) wanted = apply(op, wanted, input(datatype, kind, from, i));
        if (op == UCC_OP_AVG) wanted = kind == INTEGER ? (long)creall(wanted) / size : wanted / size;
        bool is_half = datatype == UCC_DT_FLOAT16 || datatype == UCC_DT_BFLOAT16;
        double tolerance = op != UCC_OP_AVG || kind == INTEGER ? 0 : is_half ? 1.0 / 256 : 1e-7;
        EXPECT(cabsl(load(datatype, result, i) - wanted) <= tolerance * cabsl(wanted));
    }
}

CASE(every_reduction) {
    open_world();
    for (int number = 0; number < UCC_DT_PREDEFINED_LAST; number++)
        for (int op = 0; op < UCC_OP_LAST; op++) check_reduction(UCC_PREDEFINED_DT(number), op);
}

typedef struct { int64_t low, high, sum; } span;

static ucc_status_t merge_spans(const ucc_reduce_cb_params_t *params) {
    span *dst = params->dst, *left = params->src1, *right = params->src2;
    EXPECT(params->n_vectors == 1 && dst != right);
    EXPECT(((uintptr_t)dst | (uintptr_t)left | (uintptr_t)right) % _Alignof(span) == 0);
    for (size_t i = 0; i < params->count; i++) {
        dst[i] = left[i], dst[i].sum += right[i].sum;
        if (right[i].low < dst[i].low) dst[i].low = right[i].low;
        if (right[i].high > dst[i].high) dst[i].high = right[i].high;
    }
    return *(ucc_status_t *)params->cb_ctx;
}

static ucc_coll_args_t on_spans(span *spans, size_t count, uint64_t flags, ucc_status_t *outcome) {
    ucc_generic_dt_ops_t ops = {.mask = UCC_GENERIC_DT_OPS_FIELD_FLAGS, .flags = flags, .contig_size = sizeof(span),
                                .reduce = {merge_spans, outcome}};
    ucc_coll_args_t args = sum_in_place((int *)spans, count);
    OK(ucc_dt_create_generic(&ops, NULL, &args.dst.info.datatype));
    return args;
}

CASE(generic_datatypes) {
    enum { COUNT = 20001, CONTIG = UCC_GENERIC_DT_OPS_FLAG_CONTIG, REDUCE = UCC_GENERIC_DT_OPS_FLAG_REDUCE };
    static span spans[COUNT];
    ucc_status_t outcome = UCC_OK;
    open_world();
    for (int i = 0; i < COUNT; i++) spans[i] = (span){i + rank, i + rank, 1};
    ucc_coll_args_t args = on_spans(spans, COUNT, CONTIG | REDUCE, &outcome);
    ucc_coll_req_h request = start(args, world);
    ucc_dt_destroy(args.dst.info.datatype);
    OK(finish(request));
    for (int i = 0; i < COUNT; i++) EXPECT(spans[i].low == i && spans[i].high == i + size - 1 && spans[i].sum == size);

    args = on_spans(spans, size, CONTIG, NULL);
    EXPECT(run(args, world) == UCC_ERR_NOT_SUPPORTED);
    args.coll_type = UCC_COLL_TYPE_ALLGATHER, spans[rank].sum = -rank;
    OK(run(args, world));
    for (int p = 0; p < size; p++) EXPECT(spans[p].sum == -p);
    EXPECT(run(on_spans(spans, 1, REDUCE, NULL), world) == UCC_ERR_NOT_SUPPORTED);

    plain_barrier();
    outcome = UCC_ERR_NO_MEMORY;
    EXPECT(run(on_spans(spans, 1, CONTIG | REDUCE, &outcome), world) < 0);
}
