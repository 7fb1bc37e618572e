/* Preloaded into a rank, this counts what the whole process does, UCX and the verbs provider included. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

/* In the order of the fields of `Counts` in datapath.rs. */
enum { COPIED_BYTES, ALLOCATIONS, REGISTRATIONS, KINDS };
_Atomic size_t allhands_counters[KINDS];

void *__memmove_chk(void *into, const void *from, size_t length, size_t room);
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *old, size_t size);

/* Every byte of a test's payload has 0xA in its upper half, which tells a copy of it from any other. */
void *memmove(void *into, const void *from, size_t length) {
    const unsigned char *bytes = from;
    size_t marked = 0;
    while (length >= 16 && marked < 16 && bytes[marked] >> 4 == 0xA) marked++;
    if (marked == 16) allhands_counters[COPIED_BYTES] += length;
    return __memmove_chk(into, from, length, length);
}

void *memcpy(void *into, const void *from, size_t length) { return memmove(into, from, length); }

void *malloc(size_t size) {
    allhands_counters[ALLOCATIONS]++;
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size) {
    allhands_counters[ALLOCATIONS]++;
    return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size) {
    allhands_counters[ALLOCATIONS]++;
    return __libc_realloc(old, size);
}

/* Every form of ibv_reg_mr ends in this function. UCX loads libibverbs privately, so RTLD_NEXT would not find it. */
void *ibv_reg_mr_iova2(void *domain, void *address, size_t length, uint64_t iova, unsigned access) {
    void *verbs = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
    __typeof__(ibv_reg_mr_iova2) *real = dlsym(verbs, "ibv_reg_mr_iova2");
    allhands_counters[REGISTRATIONS]++;
    return real(domain, address, length, iova, access);
}
