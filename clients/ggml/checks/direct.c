/* Uses a backend as ggml's RPC server does: with weights from the heap, in a buffer whose purpose is
 * never stated, and with no scheduler to ask whether it supports a node.
 *
 * Each word on standard input is a step, to which it replies with a line:
 *
 *   multiply   the worst error in sin(W x), of which Ork has only the product
 *   change     sets other weights
 *   read       how many of the weights read back differ from those that were set
 */
#include <err.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"

enum { COLUMNS = 2048, ROWS = 4096, WEIGHTS = COLUMNS * ROWS, TENSORS = 8 };

static struct ggml_tensor *w, *x, *y;
static int version;

static float weight(int at) {
    return (float)((at / COLUMNS + at % 7 + version) % 13 - 6) / 64;
}

static float input(int column) {
    return (float)(column % 5) / 64;
}

static struct ggml_context *new_context(void) {
    size_t bytes = TENSORS * ggml_tensor_overhead() + ggml_graph_overhead();
    return ggml_init((struct ggml_init_params){bytes, NULL, true});
}

static ggml_fp16_t *room_for_weights(void) {
    ggml_fp16_t *halves = malloc(ggml_nbytes(w));
    if (!halves) {
        errx(1, "there is no memory");
    }
    return halves;
}

static double change(void) {
    ggml_fp16_t *halves = room_for_weights();
    version++;
    for (int at = 0; at < WEIGHTS; at++) {
        halves[at] = ggml_fp32_to_fp16(weight(at));
    }
    ggml_backend_tensor_set(w, halves, 0, ggml_nbytes(w));
    free(halves);
    return 0;
}

static double read_back(void) {
    ggml_fp16_t *halves = room_for_weights();
    int differences = 0;
    ggml_backend_tensor_get(w, halves, 0, ggml_nbytes(w));
    for (int at = 0; at < WEIGHTS; at++) {
        differences += ggml_fp16_to_fp32(halves[at]) != weight(at);
    }
    free(halves);
    return differences;
}

static double multiply(ggml_backend_t backend, struct ggml_cgraph *graph) {
    static float inputs[COLUMNS], results[ROWS];
    for (int column = 0; column < COLUMNS; column++) {
        inputs[column] = input(column);
    }
    ggml_backend_tensor_set(x, inputs, 0, sizeof inputs);
    if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) {
        return NAN;
    }
    ggml_backend_tensor_get(y, results, 0, sizeof results);
    double worst = 0;
    for (int row = 0; row < ROWS; row++) {
        double sum = 0;
        for (int column = 0; column < COLUMNS; column++) {
            sum += weight(row * COLUMNS + column) * input(column);
        }
        double error = fabs(results[row] - sin(sum));
        worst = error <= worst ? worst : error;
    }
    return worst;
}

int main(void) {
    ggml_backend_load_all();
    ggml_backend_t backend = ggml_backend_init_best();
    struct ggml_context *weights = new_context(), *results = new_context();
    w = ggml_new_tensor_2d(weights, GGML_TYPE_F16, COLUMNS, ROWS);
    x = ggml_new_tensor_1d(results, GGML_TYPE_F32, COLUMNS);
    y = ggml_sin(results, ggml_mul_mat(results, w, x));
    struct ggml_cgraph *graph = ggml_new_graph(results);
    ggml_build_forward_expand(graph, y);
    ggml_backend_alloc_ctx_tensors(weights, backend);
    ggml_backend_alloc_ctx_tensors(results, backend);
    change();
    for (char step[16]; fflush(stdout) == 0 && scanf("%15s", step) == 1;) {
        printf("%g\n", strcmp(step, "change") == 0 ? change()
                       : strcmp(step, "read") == 0 ? read_back()
                                                   : multiply(backend, graph));
    }
    return 0;
}
