/* Serves the first GPU, or else the CPU, over ggml's RPC protocol, as llama.cpp's `rpc-server` does.
 * llama-cpp-python has that program's library, but not the program.
 *
 *   rpc_server HOST:PORT THREADS
 */
#include <err.h>
#include <stdlib.h>

#include "ggml-rpc.h"

int main(int count, char **arguments) {
    if (count != 3) {
        errx(1, "this needs an endpoint and a number of threads");
    }
    ggml_backend_load_all();
    ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU);
    device = device ? device : ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    ggml_backend_rpc_start_server(arguments[1], NULL, strtoul(arguments[2], NULL, 10), 1, &device);
    return 1;
}
