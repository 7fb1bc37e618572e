/* Modules and launches. This interprets the straight-line PTX that allhands writes, and refuses anything else. */
#include "standin.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NAMES = 96, INSTRUCTIONS = 512, PARAMETERS = 40, WORD = 24 };

#define OPCODES(X)                                                                                                \
    X(ret) X(mov) X(cvta) X(cvt) X(ld) X(st) X(add) X(mul) X(div) X(min) X(max) X(and) X(or) X(shl) X(shr) X(selp) \
        X(setp)
#define CONSTANT(name) OP_##name,
#define TEXT(name) #name,
typedef enum { OPCODES(CONSTANT) OPCODE_COUNT } Opcode;
static const char *const OPCODE_NAMES[] = {OPCODES(TEXT)};

typedef struct {
    char class;
    int bits;
} Type;

typedef struct {
    Opcode opcode;
    /* The first qualifier, such as "lt", "wide" or "param". */
    char qualifier[WORD];
    /* The last type, and the one before it, which a conversion has. */
    Type type, into;
    int predicate, operands[4];
} Instruction;

/* Registers, parameters and constants are all named slots. The special registers come first, then the parameters. */
enum { NONE, BLOCK_X, BLOCK_Y, WIDTH, THREAD, FIRST_PARAMETER };

typedef struct {
    Context *context;
    char entry[WORD], names[NAMES][WORD];
    uint64_t values[NAMES];
    int slots, parameters, length;
    Instruction code[INSTRUCTIONS];
} Module;

static int slot(Module *module, const char *name) {
    for (int index = 0; index < module->slots; index++) {
        if (!strcmp(module->names[index], name)) return index;
    }
    if (module->slots == NAMES) abort();
    snprintf(module->names[module->slots], WORD, "%s", name);
    module->values[module->slots] = strtoull(name, NULL, 0);
    return module->slots++;
}

static bool parse(Module *module, char *line) {
    Instruction *it = &module->code[module->length++];
    char *rest, *parts, *word = strtok_r(line, " ", &rest);
    if (word[0] == '@') it->predicate = slot(module, word + 1), word = strtok_r(NULL, " ", &rest);
    const char *name = strtok_r(word, ".", &parts);
    while (it->opcode < OPCODE_COUNT && strcmp(OPCODE_NAMES[it->opcode], name)) it->opcode++;
    for (char *part; (part = strtok_r(NULL, ".", &parts));) {
        if (atoi(part + 1)) it->into = it->type, it->type = (Type){part[0], atoi(part + 1)};
        else if (!it->qualifier[0]) snprintf(it->qualifier, WORD, "%s", part);
    }
    for (int index = 0; index < 4 && (word = strtok_r(NULL, " ,[]", &rest)); index++) {
        it->operands[index] = slot(module, word);
    }
    return it->opcode < OPCODE_COUNT && module->length < INSTRUCTIONS;
}

int cuModuleLoadData(Module **loaded, const char *ptx) {
    ENTER(true);
    Module *module = *loaded = calloc(1, sizeof *module);
    const char *special[] = {"", "%ctaid.x", "%ctaid.y", "%ntid.x", "%tid.x"}, *body = strchr(ptx, '{');
    for (int index = 0; index < FIRST_PARAMETER; index++) slot(module, special[index]);
    module->context = current;
    if (!body || sscanf(strstr(ptx, ".entry"), ".entry %23[^(]", module->entry) != 1) return INVALID_PTX;
    for (char name[WORD]; (ptx = strstr(ptx + 1, ".param .u64")) && sscanf(ptx, ".param .u64 %23[^,)]", name) == 1;) {
        module->parameters++, slot(module, name);
    }
    char *text = strdup(body), *rest;
    bool is_valid = module->parameters <= PARAMETERS;
    for (char *line = strtok_r(text, "{};\n", &rest); line && is_valid; line = strtok_r(NULL, "{};\n", &rest)) {
        is_valid = line[0] == '.' || parse(module, line);
    }
    free(text);
    return is_valid ? SUCCESS : INVALID_PTX;
}

int cuModuleGetFunction(Module **function, Module *module, const char *name) {
    ENTER(true);
    *function = module;
    return strcmp(name, module->entry) ? NOT_FOUND : SUCCESS;
}

typedef union {
    uint64_t bits;
    _Float16 f16;
    float f32;
    double f64;
} Value;

static double real(uint64_t bits, Type type) {
    Value value = {bits};
    return type.bits == 16 ? (double)value.f16 : type.bits == 32 ? value.f32 : value.f64;
}

/* A double is so precise that rounding it again gives the correctly rounded sum, product or quotient of two floats.
 * A NaN is the GPU's, which is not the host's. */
static uint64_t rounded(double number, Type type) {
    Value value = {0};
    if (isnan(number)) return UINT64_MAX >> (65 - type.bits);
    if (type.bits == 16) value.f16 = (_Float16)number;
    else if (type.bits == 32) value.f32 = (float)number;
    else value.f64 = number;
    return value.bits;
}

static __int128 integer(uint64_t bits, Type type) {
    int unused = 64 - type.bits;
    return type.class == 's' ? (__int128)((int64_t)(bits << unused) >> unused) : (__int128)(bits << unused >> unused);
}

static bool compare(const char *how, double a, double b) {
    return how[0] == 'n' ? isnan(a) || isnan(b) : how[0] == 'l' ? a < b : how[1] == 't' ? a > b : a >= b;
}

/* A GPU faults on memory that is not its own, or is not aligned. */
static char *global(Address address, Type type) {
    char *bytes = range_of(address) && address % (type.bits / 8) == 0 ? backing(address, type.bits / 8) : NULL;
    if (!bytes) fputs("a kernel has touched a bad address\n", stderr), abort();
    return bytes;
}

static void run_thread(const Module *module, uint64_t *slots) {
    for (const Instruction *it = module->code;; it++) {
        if (it->predicate && !slots[it->predicate]) continue;
        Type type = it->type;
        uint64_t *into = &slots[it->operands[0]], first = slots[it->operands[1]], second = slots[it->operands[2]];
        if (it->opcode == OP_ret) return;
        bool is_real = type.class == 'f';
        double x = is_real ? real(first, type) : 0, y = is_real ? real(second, type) : 0;
        __int128 a = integer(first, type), b = integer(second, type);
        switch (it->opcode) {
        case OP_st: memcpy(global(*into, type), &first, type.bits / 8); break;
        case OP_ld:
            *into = 0;
            memcpy(into, it->qualifier[0] == 'p' ? (char *)&first : global(first, type), type.bits / 8);
            break;
        case OP_cvt: *into = is_real ? rounded(x, it->into) : (uint64_t)integer(a, it->into); break;
        case OP_add: *into = is_real ? rounded(x + y, type) : (uint64_t)(a + b); break;
        case OP_mul: *into = is_real ? rounded(x * y, type) : (uint64_t)a * (uint64_t)b; break;
        case OP_div: *into = is_real ? rounded(x / y, type) : (uint64_t)(a / b); break;
        case OP_min: *into = a < b ? a : b; break;
        case OP_max: *into = a > b ? a : b; break;
        case OP_and: *into = a & b; break;
        case OP_or: *into = a | b; break;
        case OP_shl: *into = a << b; break;
        case OP_shr: *into = a >> b; break;
        case OP_selp: *into = slots[it->operands[3]] ? a : b; break;
        case OP_setp: *into = is_real ? compare(it->qualifier, x, y) : compare(it->qualifier, a, b); break;
        default: *into = a;
        }
    }
}

typedef struct {
    const Module *module;
    unsigned columns, rows;
    uint64_t slots[NAMES];
} Launch;

static bool has_broken_kernels;

/* From now on, launches do nothing. */
void standin_break_kernels(void) { has_broken_kernels = true; }

static bool run_grid(void *data) {
    Launch *launch = data;
    uint64_t *slots = launch->slots;
    for (slots[BLOCK_Y] = 0; slots[BLOCK_Y] < launch->rows && !has_broken_kernels; slots[BLOCK_Y]++) {
        for (slots[BLOCK_X] = 0; slots[BLOCK_X] < launch->columns; slots[BLOCK_X]++) {
            for (slots[THREAD] = 0; slots[THREAD] < slots[WIDTH]; slots[THREAD]++) run_thread(launch->module, slots);
        }
    }
    return true;
}

int cuLaunchKernel(Module *module, unsigned columns, unsigned rows, unsigned layers, unsigned width, unsigned height,
                   unsigned depth, unsigned shared, Stream *stream, void **parameters, void **extra) {
    ENTER(true);
    if (!(stream = resolve(stream)) || module->context != current) return INVALID_HANDLE;
    bool is_flat = layers == 1 && height == 1 && depth == 1 && !shared && !extra;
    if (!is_flat || !columns || !rows || rows > 65535 || width > 1024) return INVALID_VALUE;
    Launch *launch = malloc(sizeof *launch);
    launch->module = module, launch->columns = columns, launch->rows = rows;
    memcpy(launch->slots, module->values, sizeof launch->slots);
    launch->slots[WIDTH] = width;
    for (int index = 0; index < module->parameters; index++) {
        memcpy(&launch->slots[FIRST_PARAMETER + index], parameters[index], sizeof(uint64_t));
    }
    enqueue(stream, run_grid, launch);
    return SUCCESS;
}
