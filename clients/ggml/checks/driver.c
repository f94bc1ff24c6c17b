/* Makes the libllama calls that `driver.py` asks for, and no others.
 *
 * llama.cpp's tools warm up, split batches and print rounded figures, so they give neither exact
 * logits nor a known number of graphs. This program is started as
 *
 *   driver MODEL [SETTING=VALUE]...
 *
 * and reads commands, as words, from standard input. It replies once to loading and once to each
 * command, with a line "STATUS SECONDS ROWS COLUMNS" and then that many floats, in binary.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "llama.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

static char **settings;
static struct llama_model *model;
static struct llama_context *context;
static struct timespec started;
static int polls_before_abort = -1;

static void require(bool condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "driver: cannot %s\n", what);
        exit(1);
    }
}

static const char *setting(const char *name) {
    size_t length = strlen(name);
    for (char **each = settings; *each; each++) {
        if (strncmp(*each, name, length) == 0 && (*each)[length] == '=') {
            return *each + length + 1;
        }
    }
    return NULL;
}

static int number_setting(const char *name, int otherwise) {
    const char *value = setting(name);
    return value ? atoi(value) : otherwise;
}

static int read_number(void) {
    int number = 0;
    require(scanf("%d", &number) == 1, "read a number");
    return number;
}

/* The rest of the line, which lasts until the next call. */
static const char *read_path(void) {
    static char path[4096];
    require(scanf(" %4095[^\n]", path) == 1, "read a path");
    return path;
}

static void begin_reply(int status, int rows, int columns) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    double seconds = (now.tv_sec - started.tv_sec) + (now.tv_nsec - started.tv_nsec) * 1e-9;
    printf("%d %.9f %d %d\n", status, seconds, rows, columns);
}

static void write_row(const float *row, int columns) {
    require(row && fwrite(row, sizeof *row, columns, stdout) == (size_t)columns, "write a row");
}

static int vocabulary_size(void) {
    return llama_vocab_n_tokens(llama_model_get_vocab(model));
}

static bool should_abort(void *unused) {
    (void)unused;
    if (polls_before_abort > 0) {
        polls_before_abort--;
    }
    return polls_before_abort == 0;
}

/* Replies when half of the weights are loaded, and waits for a number before going on. */
static bool pause_halfway(float progress, void *has_paused) {
    if (progress >= 0.5 && !*(bool *)has_paused) {
        *(bool *)has_paused = true;
        begin_reply(0, 0, 0);
        fflush(stdout);
        read_number();
    }
    return true;
}

/* Adds the devices of RPC servers, whose endpoints have commas between them. */
static void add_servers(const char *endpoints) {
    ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
    require(rpc != NULL, "use servers without ggml's RPC backend");
    void *address = ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server");
    ggml_backend_reg_t (*add)(const char *);
    memcpy(&add, &address, sizeof add);
    char endpoint[64];
    for (int length; sscanf(endpoints, "%63[^,]%n", endpoint, &length) == 1;) {
        ggml_backend_register(add(endpoint));
        endpoints += length + (endpoints[length] == ',');
    }
    /* llama.cpp's programs do this again for some of the options that may follow `--rpc`. */
    ggml_backend_load_all();
}

static void load(const char *path) {
    if (setting("rpc")) {
        add_servers(setting("rpc"));
    }
    struct llama_model_params loading = llama_model_default_params();
    bool is_mapped = number_setting("mmap", true), is_locked = number_setting("mlock", false);
#ifdef HAS_LOAD_MODE
    if (!is_mapped || is_locked) {
        loading.load_mode = is_mapped * LLAMA_LOAD_MODE_MMAP + is_locked * LLAMA_LOAD_MODE_MLOCK;
    }
#else
    loading.use_mmap = is_mapped;
    loading.use_mlock = is_locked;
#endif
    ggml_backend_dev_t no_devices[] = {NULL};
    loading.devices = number_setting("gpus", true) ? NULL : no_devices;
    bool has_paused = !number_setting("pause", false);
    loading.progress_callback = pause_halfway;
    loading.progress_callback_user_data = &has_paused;
    model = llama_model_load_from_file(path, loading);
    require(model != NULL, "load the model");

    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = number_setting("context", 512);
    parameters.n_batch = parameters.n_ctx;
    parameters.n_ubatch = number_setting("batch", 512);
    parameters.n_seq_max = number_setting("sequences", 1);
    parameters.kv_unified = number_setting("unified", false);
    parameters.n_threads = parameters.n_threads_batch = number_setting("threads", 1);
    parameters.flash_attn_type = number_setting("flash_attention", LLAMA_FLASH_ATTN_TYPE_AUTO);
    parameters.type_k = parameters.type_v = number_setting("cache", GGML_TYPE_F16);
    parameters.embeddings = number_setting("embeddings", false);
    parameters.abort_callback = number_setting("cancellable", false) ? should_abort : NULL;
    context = llama_init_from_model(model, parameters);
    require(context != NULL, "make a context");

    if (setting("adapter")) {
        struct llama_adapter_lora *adapter = llama_adapter_lora_init(model, setting("adapter"));
        float scale = 1;
        require(adapter && !llama_set_adapters_lora(context, &adapter, 1, &scale), "adapt");
    }
    begin_reply(0, 0, 0);
}

static void append(struct llama_batch *batch, int token, int position, int sequence, bool output) {
    int index = batch->n_tokens++;
    batch->token[index] = token;
    batch->pos[index] = position;
    batch->n_seq_id[index] = 1;
    batch->seq_id[index][0] = sequence;
    batch->logits[index] = output;
}

/* A count, and for each token its number, position and sequence, and whether it has an output. */
static struct llama_batch read_batch(void) {
    int count = read_number();
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    while (batch.n_tokens < count) {
        int token = read_number();
        int position = read_number();
        int sequence = read_number();
        append(&batch, token, position, sequence, read_number());
    }
    return batch;
}

/* Replies with the logits of the tokens that have an output. */
static void decode(void) {
    struct llama_batch batch = read_batch();
    int status = llama_decode(context, batch);
    int rows = 0;
    for (int index = 0; status == 0 && index < batch.n_tokens; index++) {
        rows += batch.logits[index];
    }
    begin_reply(status, rows, vocabulary_size());
    if (rows > 0) {
        write_row(llama_get_logits(context), rows * vocabulary_size());
    }
    llama_batch_free(batch);
}

/* Replies with an embedding for each token or, if the model pools them, for each sequence. */
static void encode(void) {
    struct llama_batch batch = read_batch();
    require(llama_encode(context, batch) == 0, "encode");
    enum llama_pooling_type pooling = llama_pooling_type(context);
    bool is_pooled = pooling != LLAMA_POOLING_TYPE_NONE;
    int rows = is_pooled ? batch.seq_id[batch.n_tokens - 1][0] + 1 : batch.n_tokens;
    int columns = pooling == LLAMA_POOLING_TYPE_RANK ? (int)llama_model_n_cls_out(model)
                                                     : llama_model_n_embd(model);
    begin_reply(0, rows, columns);
    for (int row = 0; row < rows; row++) {
        write_row(is_pooled ? llama_get_embeddings_seq(context, row)
                            : llama_get_embeddings_ith(context, row),
                  columns);
    }
    llama_batch_free(batch);
}

/* Decodes STEPS batches, of TOKENS tokens for each of SEQUENCES, and replies with the last logits.
 * A token depends only on its position and sequence, so that two runs can be compared. */
static void advance(void) {
    int steps = read_number();
    int tokens = read_number();
    int sequences = read_number();
    struct llama_batch batch = llama_batch_init(tokens * sequences, 0, 1);
    int status = 0;
    for (int step = 0; step < steps && status == 0; step++) {
        batch.n_tokens = 0;
        for (int sequence = 0; sequence < sequences; sequence++) {
            int next = llama_memory_seq_pos_max(llama_get_memory(context), sequence) + 1;
            for (int index = 0; index < tokens; index++) {
                int token = ((next + index) * 7919 + sequence * 104729) % vocabulary_size();
                append(&batch, token, next + index, sequence, index == tokens - 1);
            }
        }
        status = llama_decode(context, batch);
        llama_synchronize(context);
    }
    require(status == 0, "advance");
    begin_reply(0, sequences, vocabulary_size());
    write_row(llama_get_logits(context), sequences * vocabulary_size());
    llama_batch_free(batch);
}

/* Removes the positions from FIRST up to END of every sequence, and closes the gap. */
static void discard(void) {
    int first = read_number();
    int end = read_number();
    llama_memory_t memory = llama_get_memory(context);
    bool is_removed = llama_memory_seq_rm(memory, -1, first, end);
    for (int sequence = 0; end >= 0 && sequence < (int)llama_n_seq_max(context); sequence++) {
        llama_memory_seq_add(memory, sequence, end, -1, first - end);
    }
    begin_reply(!is_removed, 0, 0);
}

static void clear(void) {
    llama_memory_clear(llama_get_memory(context), true);
    begin_reply(0, 0, 0);
}

static void save(void) {
    llama_token none = 0;
    begin_reply(!llama_state_seq_save_file(context, read_path(), 0, &none, 0), 0, 0);
}

static void restore(void) {
    llama_token none = 0;
    size_t count = 0;
    begin_reply(!llama_state_seq_load_file(context, read_path(), 0, &none, 0, &count), 0, 0);
}

/* Makes the abort callback answer yes from its Nth call on, or never if N is negative. */
static void cancel(void) {
    polls_before_abort = read_number();
    begin_reply(0, 0, 0);
}

/* Replies with the tokens of a text. */
static void tokenize(void) {
    int length = read_number();
    char *text = calloc(length + 1, 1);
    llama_token *tokens = calloc(length + 1, sizeof *tokens);
    require(text && tokens, "allocate");
    require(getchar() == '\n' && fread(text, 1, length, stdin) == (size_t)length, "read a text");
    int count = llama_tokenize(llama_model_get_vocab(model), text, length, tokens, length, 0, 0);
    require(count >= 0, "tokenize");
    begin_reply(0, count, 1);
    for (int index = 0; index < count; index++) {
        write_row(&(float){tokens[index]}, 1);
    }
    free(tokens);
    free(text);
}

/* Replies with this thread's OpenMP settings. */
static void openmp(void) {
    static const char *const GETTERS[] = {"omp_get_max_threads", "omp_get_max_active_levels",
                                          "omp_get_dynamic", "omp_get_thread_limit"};
    begin_reply(0, LENGTH(GETTERS), 1);
    for (size_t index = 0; index < LENGTH(GETTERS); index++) {
        int (*get)(void) = __extension__(int (*)(void)) dlsym(RTLD_DEFAULT, GETTERS[index]);
        require(get != NULL, "find OpenMP");
        write_row(&(float){get()}, 1);
    }
}

static const struct {
    const char *name;
    void (*run)(void);
} COMMANDS[] = {
    {"advance", advance}, {"cancel", cancel},     {"clear", clear},   {"decode", decode},
    {"discard", discard}, {"encode", encode},     {"openmp", openmp}, {"restore", restore},
    {"save", save},       {"tokenize", tokenize},
};

int main(int count, char **arguments) {
    require(count >= 2, "run without a model");
    settings = arguments + 2;
    clock_gettime(CLOCK_MONOTONIC, &started);
    ggml_backend_load_all();
    llama_backend_init();
    load(arguments[1]);
    for (char name[16]; fflush(stdout) == 0 && scanf("%15s", name) == 1;) {
        size_t index = 0;
        while (strcmp(COMMANDS[index].name, name) != 0) {
            require(++index < LENGTH(COMMANDS), "understand a command");
        }
        clock_gettime(CLOCK_MONOTONIC, &started);
        COMMANDS[index].run();
    }
    llama_free(context);
    llama_model_free(model);
    return 0;
}
