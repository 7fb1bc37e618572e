/* Configurations, and the private symbols that UCC's own programs link. */
#include "harness.h"

CASE(a_configuration_prints_what_it_became) {
    char *text;
    size_t length;
    ucc_lib_config_h config;
    FILE *stream = open_memstream(&text, &length);
    setenv("TEST_UCC_TL_UCP_PRECONNECT", "6", 1);
    OK(ucc_lib_config_read("TEST", NULL, &config));
    OK(ucc_lib_config_modify(config, "CLS", "basic"));
    ucc_lib_config_print(config, stream, "title", UCC_CONFIG_PRINT_CONFIG | UCC_CONFIG_PRINT_HEADER);
    ucc_lib_config_release(config);
    fclose(stream);
    EXPECT(strstr(text, "# title") && strstr(text, "UCC_CLS=basic") && strstr(text, "ALLHANDS_PRECONNECT=6"));
    EXPECT(ucc_lib_config_read(NULL, "/no/such/ucc.conf", &config) == UCC_ERR_NOT_FOUND);
}

CASE(the_one_sided_alltoallv_is_refused) {
    uint32_t zeros[MAX_RANKS] = {0};
    setenv("UCC_TL_UCP_TUNE", "alltoallv:@onesided", 1);
    open_world();
    ucc_coll_args_t args = args_for(UCC_COLL_TYPE_ALLTOALLV);
    args.src.info_v = args.dst.info_v =
        (ucc_coll_buffer_info_v_t){NULL, (void *)zeros, (void *)zeros, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
    OK(run(args, world));
    add_flags(&args, UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS);
    EXPECT(run(args, world) == UCC_ERR_NOT_SUPPORTED);
}

typedef struct { ucc_memory_type_t type; int from_pool; char *address; } allocation;
extern const size_t ucc_dt_predefined_sizes[UCC_DT_PREDEFINED_LAST];
extern const char *const ucc_memory_type_names[7];
ucc_status_t ucc_mc_alloc(allocation **, size_t, ucc_memory_type_t), ucc_mc_free(allocation *);
ucc_status_t ucc_mc_memcpy(void *, const void *, size_t, ucc_memory_type_t, ucc_memory_type_t);
ucc_status_t ucc_str_to_memunits(const char *, size_t *);

CASE(private_symbols) {
    allocation *block;
    size_t bytes;
    EXPECT(ucc_dt_predefined_sizes[UCC_DT_BFLOAT16 >> 3] == 2 && !strcmp(ucc_memory_type_names[5], "unknown"));
    OK(ucc_str_to_memunits("4k", &bytes));
    EXPECT(bytes == 4096 && ucc_mc_alloc(&block, bytes, UCC_MEMORY_TYPE_CUDA) == UCC_ERR_NOT_SUPPORTED);
    OK(ucc_mc_alloc(&block, bytes, UCC_MEMORY_TYPE_HOST));
    OK(ucc_mc_memcpy(block->address, "hands", 6, UCC_MEMORY_TYPE_HOST, UCC_MEMORY_TYPE_HOST));
    EXPECT(!strcmp(block->address, "hands"));
    OK(ucc_mc_free(block));
}
