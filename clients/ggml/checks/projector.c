/* Encodes a made-up picture or sound with libmtmd, and writes the embeddings as f32.
 *
 *   projector MODEL.gguf PROJECTOR.gguf flash|plain OUTPUT
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"
#include "mtmd.h"

enum { COLUMNS = 224, ROWS = 168, SAMPLES = 32000 };

#define require(holds, what) ((holds) ? (void)0 : errx(1, "cannot %s", what))

static mtmd_bitmap *picture(void) {
    static unsigned char pixels[COLUMNS * ROWS * 3];
    for (size_t at = 0; at < sizeof pixels; at++) {
        pixels[at] = (unsigned char)(at / 97 * 31 + at % 3 * 70 + (size_t)(rand() % 64));
    }
    return mtmd_bitmap_init(COLUMNS, ROWS, pixels);
}

static mtmd_bitmap *sound(void) {
    static float samples[SAMPLES];
    for (int at = 0; at < SAMPLES; at++) {
        samples[at] = (float)(at % (20 + at / 400) + rand() % 8) / 200;
    }
    return mtmd_bitmap_init_from_audio(SAMPLES, samples);
}

int main(int count, char **words) {
    require(count == 5, "do without four arguments");
    ggml_backend_load_all();
    struct llama_model *model = llama_model_load_from_file(words[1], llama_model_default_params());
    require(model, "load the model");
    struct mtmd_context_params options = mtmd_context_params_default();
    options.n_threads = 2;
    if (strcmp(words[3], "plain") == 0) {
        options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    mtmd_context *context = mtmd_init_from_file(words[2], model, options);
    require(context, "load the projector");

    const mtmd_bitmap *input = mtmd_support_vision(context) ? picture() : sound();
    const mtmd_input_text text = {mtmd_default_marker(), false, true};
    mtmd_input_chunks *chunks = mtmd_input_chunks_init();
    require(mtmd_tokenize(context, chunks, &text, &input, 1) == 0, "tokenize");
    FILE *output = fopen(words[4], "wb");
    require(output, "open the output");
    for (size_t index = 0; index < mtmd_input_chunks_size(chunks); index++) {
        const mtmd_input_chunk *chunk = mtmd_input_chunks_get(chunks, index);
        if (mtmd_input_chunk_get_type(chunk) != MTMD_INPUT_CHUNK_TYPE_TEXT) {
            require(mtmd_encode_chunk(context, chunk) == 0, "encode");
            size_t row = sizeof(float) * (size_t)llama_model_n_embd(model);
            size_t rows = mtmd_input_chunk_get_n_tokens(chunk);
            fwrite(mtmd_get_output_embd(context), row, rows, output);
            puts("encoded");
        }
    }
    return fclose(output);
}
