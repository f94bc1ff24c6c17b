/* Uses a backend as ggml's RPC server does: with weights from the heap, in a buffer whose purpose is
 * never stated, and with no scheduler to ask whether it supports a node.
 *
 * Each word on standard input is a step, to which it replies with a line:
 *
 *   multiply   the worst error in sin(W x), of which Ork has only the product, and in the product
 *              with a small matrix that holds W's first rows
 *   fork       the same in a forked child
 *   change     sets other weights
 *   load       the same by way of the file that the argument names, which is overwritten
 *   patch      sets W's first row again
 *   input      marks both matrices as inputs of the graph
 *   read       how many of the weights read back differ from those that were set
 */
#include <err.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <sys/param.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"

enum { COLUMNS = 2048, ROWS = 4096, SMALL_ROWS = 4, WEIGHTS = COLUMNS * ROWS, TENSORS = 8 };

static struct ggml_tensor *w, *small, *x, *y, *small_y;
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

/* Sets the first bytes of both matrices. */
static double set(size_t bytes, const char *path) {
    ggml_fp16_t *halves = room_for_weights();
    for (int at = 0; at < WEIGHTS; at++) {
        halves[at] = ggml_fp32_to_fp16(weight(at));
    }
    FILE *file = path ? fopen(path, "w+") : NULL;
    if (path && (!file || fwrite(halves, bytes, 1, file) != 1 || fseek(file, 0, SEEK_SET) != 0 ||
                 fread(halves, bytes, 1, file) != 1)) {
        err(1, "%s", path);
    }
    ggml_backend_tensor_set(w, halves, 0, bytes);
    ggml_backend_tensor_set(small, halves, 0, MIN(bytes, ggml_nbytes(small)));
    if (file) {
        fclose(file);
    }
    free(halves);
    return 0;
}

static double change(const char *path) {
    version++;
    return set(ggml_nbytes(w), path);
}

static double mark_input(void) {
    ggml_set_input(w);
    ggml_set_input(small);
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
    static float inputs[COLUMNS], results[ROWS], sums[SMALL_ROWS];
    for (int column = 0; column < COLUMNS; column++) {
        inputs[column] = input(column);
    }
    ggml_backend_tensor_set(x, inputs, 0, sizeof inputs);
    if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) {
        return NAN;
    }
    ggml_backend_tensor_get(y, results, 0, sizeof results);
    ggml_backend_tensor_get(small_y, sums, 0, sizeof sums);
    double worst = 0;
    for (int row = 0; row < ROWS; row++) {
        double sum = 0;
        for (int column = 0; column < COLUMNS; column++) {
            sum += weight(row * COLUMNS + column) * input(column);
        }
        double error = fabs(results[row] - sin(sum));
        error += row < SMALL_ROWS ? fabs(sums[row] - sum) : 0;
        worst = error <= worst ? worst : error;
    }
    return worst;
}

static void multiply_in_child(ggml_backend_t backend, struct ggml_cgraph *graph) {
    if (fork() == 0) {
        printf("%g\n", multiply(backend, graph));
        _exit(fflush(stdout));
    }
    wait(NULL);
}

int main(int count, char **arguments) {
    if (count != 2) {
        errx(2, "usage: direct FILE");
    }
    ggml_backend_load_all();
    ggml_backend_t backend = ggml_backend_init_best();
    struct ggml_context *weights = new_context(), *results = new_context();
    w = ggml_new_tensor_2d(weights, GGML_TYPE_F16, COLUMNS, ROWS);
    small = ggml_new_tensor_2d(weights, GGML_TYPE_F16, COLUMNS, SMALL_ROWS);
    x = ggml_new_tensor_1d(results, GGML_TYPE_F32, COLUMNS);
    small_y = ggml_mul_mat(results, small, x);
    y = ggml_sin(results, ggml_mul_mat(results, w, x));
    struct ggml_cgraph *graph = ggml_new_graph(results);
    ggml_build_forward_expand(graph, small_y);
    ggml_build_forward_expand(graph, y);
    ggml_backend_alloc_ctx_tensors(weights, backend);
    ggml_backend_alloc_ctx_tensors(results, backend);
    change(NULL);
    for (char step[16]; fflush(stdout) == 0 && scanf("%15s", step) == 1;) {
        if (strcmp(step, "fork") == 0) {
            multiply_in_child(backend, graph);
            continue;
        }
        printf("%g\n", strcmp(step, "change") == 0  ? change(NULL)
                       : strcmp(step, "load") == 0  ? change(arguments[1])
                       : strcmp(step, "patch") == 0 ? set(w->nb[1], NULL)
                       : strcmp(step, "input") == 0 ? mark_input()
                       : strcmp(step, "read") == 0  ? read_back()
                                                    : multiply(backend, graph));
    }
    return 0;
}
