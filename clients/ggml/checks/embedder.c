/* Uses libllama as a program of its own would, in ways that llama.cpp's tools never do.
 *
 *   embedder fork MODEL      forks workers while a thread decodes; prints one text for each
 *   embedder threads MODEL   loads the model on two threads at once; prints two texts and RssAnon
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "llama.h"

enum { WORKERS = 3, NEW_TOKENS = 4, MOST_TOKENS = 32, WORKER_SECONDS = 60 };

static const char *const PROMPTS[WORKERS + 1] = {
    "The capital of France is", "One, two, three,", "Water boils at", "Once upon a"};

static const char *path;
static atomic_int texts_by_thread;
static atomic_bool workers_have_ended;
static pthread_barrier_t both_are_loading;

static void require(bool condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "embedder: cannot %s\n", what);
        _exit(1);
    }
}

static struct llama_context *new_context(struct llama_model *model) {
    require(model != NULL, "load the model");
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = 256;
    parameters.n_batch = parameters.n_ubatch = MOST_TOKENS;
    /* OpenMP's threads do not survive a fork. */
    parameters.n_threads = parameters.n_threads_batch = 1;
    struct llama_context *context = llama_init_from_model(model, parameters);
    require(context != NULL, "make a context");
    return context;
}

/* Prints the prompt and the numbers of the likeliest tokens after it, on one line. */
static void complete(struct llama_context *context, const char *prompt) {
    const struct llama_vocab *vocabulary = llama_model_get_vocab(llama_get_model(context));
    struct llama_sampler *greedy = llama_sampler_init_greedy();
    llama_token tokens[MOST_TOKENS];
    int count = llama_tokenize(vocabulary, prompt, strlen(prompt), tokens, MOST_TOKENS, 1, 0);
    char line[256];
    int length = snprintf(line, sizeof line, "%s:", prompt);
    llama_memory_clear(llama_get_memory(context), true);
    for (int step = 0; step < NEW_TOKENS; step++) {
        require(llama_decode(context, llama_batch_get_one(tokens, count)) == 0, "decode");
        tokens[0] = llama_sampler_sample(greedy, context, -1);
        count = 1;
        length += snprintf(line + length, sizeof line - length, " %d", tokens[0]);
    }
    dprintf(STDOUT_FILENO, "%s\n", line);
    llama_sampler_free(greedy);
}

static void *keep_completing(void *context) {
    while (!workers_have_ended) {
        complete(context, PROMPTS[WORKERS]);
        texts_by_thread++;
    }
    return NULL;
}

static void fork_workers(void) {
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    struct llama_context *for_workers = new_context(model);
    pthread_t thread;
    require(!pthread_create(&thread, NULL, keep_completing, new_context(model)), "start a thread");
    while (texts_by_thread == 0) {
        usleep(1000);
    }
    for (int worker = 0; worker < WORKERS; worker++) {
        usleep(20000);
        if (fork() == 0) {
            alarm(WORKER_SECONDS);
            complete(for_workers, PROMPTS[worker]);
            _exit(0);
        }
    }
    for (int worker = 0; worker < WORKERS; worker++) {
        int status = 1;
        require(wait(&status) > 0 && status == 0, "finish a worker");
    }
    workers_have_ended = true;
    pthread_join(thread, NULL);
}

/* Holds a loader back until the other, too, has placed its tensors and has set none. */
static bool wait_for_the_other(float progress, void *has_waited) {
    (void)progress;
    if (!*(bool *)has_waited) {
        *(bool *)has_waited = true;
        pthread_barrier_wait(&both_are_loading);
    }
    return true;
}

static void *load(void *unused) {
    (void)unused;
    bool has_waited = false;
    struct llama_model_params parameters = llama_model_default_params();
    parameters.progress_callback = wait_for_the_other;
    parameters.progress_callback_user_data = &has_waited;
    return llama_model_load_from_file(path, parameters);
}

static void load_on_two_threads(void) {
    pthread_t thread;
    void *models[2];
    pthread_barrier_init(&both_are_loading, NULL, 2);
    require(!pthread_create(&thread, NULL, load, NULL), "start a thread");
    models[0] = load(NULL);
    pthread_join(thread, &models[1]);
    complete(new_context(models[0]), PROMPTS[0]);
    complete(new_context(models[1]), PROMPTS[0]);

    FILE *status = fopen("/proc/self/status", "r");
    require(status != NULL, "read the status");
    for (char line[256]; fgets(line, sizeof line, status);) {
        if (strncmp(line, "RssAnon:", 8) == 0) {
            fputs(line, stdout);
        }
    }
    fclose(status);
}

int main(int count, char **arguments) {
    require(count == 3, "run without a mode and a model");
    path = arguments[2];
    ggml_backend_load_all();
    llama_backend_init();
    if (strcmp(arguments[1], "fork") == 0) {
        fork_workers();
    } else {
        load_on_two_threads();
    }
    return 0;
}
