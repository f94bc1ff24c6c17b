/* libork: multiply matrices through the Ork daemon.
 *
 * Matrices are row-major with no gaps. A pointer is NULL or valid for the size that its function
 * states, and libork keeps none after it returns. A call that fails sets any handle that it would
 * have given to NULL, and leaves its other outputs alone.
 *
 * Every call blocks. Any thread may use any handle, and the calls of one session take turns. A
 * handle is freed once, when no call is using it. A forked child opens a session of its own:
 * the handles that it inherits can only be freed.
 */

#ifndef ORK_H
#define ORK_H

/* Generated from clients/c/src by cbindgen. Do not edit. */

#include <stddef.h>
#include <stdint.h>

// A session with the daemon.
typedef struct ork_client ork_client;

// A weight that the daemon holds.
typedef struct ork_weight ork_weight;

// ORK_OK, or why a call failed. Later releases may add codes.
typedef int ork_result;

// How an operation may run. 0 lets the daemon choose the backend, at precision auto.
typedef uint32_t ork_flags;

// The call succeeded.
#define ORK_OK 0

// An argument is wrong: a pointer, a type, a shape or an id.
#define ORK_ERROR_INVALID 1

// A quota or the daemon's memory budget has no room.
#define ORK_ERROR_LIMIT 2

// The backend that the flags name cannot run the operation.
#define ORK_ERROR_DECLINED 3

// A device failed, and no other could take over.
#define ORK_ERROR_FAULT 4

// The daemon cannot be reached, or has gone. Connect again, and load the weights again.
#define ORK_ERROR_DISCONNECTED 5

// Anything else.
#define ORK_ERROR_OTHER 6

// This thread's interrupt check ended the wait. The session carries on.
#define ORK_ERROR_INTERRUPTED 7

// Run on the NPU or fail with the reason.
#define ORK_BACKEND_NPU 1

// Run on Vulkan or fail with the reason.
#define ORK_BACKEND_VULKAN 2

// Run on the CPU.
#define ORK_BACKEND_CPU 4

// Keep each row's relative RMS error under 0.2%. Otherwise X may be quantised to 8 bits.
#define ORK_PRECISION_HIGH 256

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The cause of this thread's latest failure, as UTF-8. Valid until its next failure.
const char *ork_last_error(void);

// The library's release, such as "0.1.0".
const char *ork_version(void);

// Opens a session. A NULL `socket` means $ORK_SOCKET, or else /run/ork/ork.sock.
ork_result ork_connect(const char *socket, ork_client **client);

// Opens a session as ork_connect does, with a name and a priority.
//
// `name` is what `ork-client status` calls the client, or NULL for $ORK_NAME or else the program's
// name. `priority` sets its share of a busy device: "interactive", "normal" or "batch", or NULL for
// $ORK_PRIORITY or else "normal".
ork_result ork_connect_as(const char *socket,
                          const char *name,
                          const char *priority,
                          ork_client **client);

// Frees a client, if it is not NULL. The session lasts until its weights are freed too.
void ork_client_free(ork_client *client);

// Makes this thread's calls interruptible, or with NULL no longer so.
//
// While a call waits, `check` runs about ten times a second, and sooner after most signals. If it returns
// anything but 0, the call fails with ORK_ERROR_INTERRUPTED.
void ork_set_interrupt_check(int (*check)(void));

// Gives what `ork-client status --json` prints. Valid until this thread asks again.
ork_result ork_status_json(const ork_client *client, const char **json);

// Copies a weight into the daemon: `experts` matrices (1 if it is dense) of `n` rows of `k`.
//
// `weight_type` is "i8", "f32", "f16", "bf16" or a GGUF name such as "q4_k". `data` holds `bytes`
// bytes, laid out as in a GGUF file.
ork_result ork_load(const ork_client *client,
                    const char *weight_type,
                    size_t experts,
                    size_t n,
                    size_t k,
                    const void *data,
                    size_t bytes,
                    ork_weight **weight);

// Frees a weight, if it is not NULL.
void ork_weight_free(ork_weight *weight);

// Y = X * W^T, where `x` is `m` rows of K and `y` has room for `m` rows of N.
//
// `x_type` is "f32", "f16" or "bf16", and then Y is float; or "i8", for an i8 weight, and then Y
// is int32_t.
ork_result ork_matmul(const ork_weight *weight,
                      const char *x_type,
                      const void *x,
                      size_t m,
                      void *y,
                      ork_flags flags);

// Multiplies each token by the experts that it names.
//
// `ids` is `tokens` rows of `experts_used`, and `y` gets a row of N for each id: zeros for -1.
// `x_rows` is `tokens`, or one row for each id. The types are as for ork_matmul.
ork_result ork_matmul_id(const ork_weight *weight,
                         const char *x_type,
                         const void *x,
                         size_t x_rows,
                         const int32_t *ids,
                         size_t tokens,
                         size_t experts_used,
                         void *y,
                         ork_flags flags);

// Decodes the `count` rows that `ids` names. `y` has room for `count` rows of K.
ork_result ork_get_rows(const ork_weight *weight,
                        const int32_t *ids,
                        size_t count,
                        float *y,
                        ork_flags flags);

// Where this thread's latest operation ran, such as "npu". Valid until its next operation.
const char *ork_last_backend(void);

// How this thread's latest operation ran, such as "full-k". Valid until its next operation.
const char *ork_last_tactic(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ORK_H */
