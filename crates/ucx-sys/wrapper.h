/* The input of bindgen; see build.rs. */
#include <ucp/api/ucp.h>
#include <uct/api/uct.h>
#include <ucs/async/async_fwd.h>
#include <ucs/debug/debug.h>
#include <ucs/sys/string.h>

/* From ucs/debug/log_def.h, with the va_list as the pointer that it is passed as on x86-64, AArch64 and
 * POWER, so that one set of bindings serves all three. A handler returns 0 to stop a message, 1 to pass it on. */
typedef unsigned (*ucs_log_func_t)(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                                   const void *component, const char *format, void *arguments);
void ucs_log_push_handler(ucs_log_func_t handler);
