// cc matmul.c $(pkg-config --cflags --libs ork)

#include <ork.h>
#include <stdio.h>

int main(void) {
    const float w[2][3] = {{1, 0, 0}, {1, 1, 1}};
    const float x[3] = {2, 3, 4};
    float y[2];

    ork_client *client = NULL;
    ork_weight *weight = NULL;
    int failed = ork_connect(NULL, &client) != ORK_OK ||
                 ork_load(client, "f32", 1, 2, 3, w, sizeof w, &weight) != ORK_OK ||
                 ork_matmul(weight, "f32", x, 1, y, 0) != ORK_OK;
    if (failed) {
        fprintf(stderr, "%s\n", ork_last_error());
    } else {
        printf("y = [%g, %g], on %s\n", y[0], y[1], ork_last_backend());
    }
    ork_weight_free(weight);
    ork_client_free(client);
    return failed;
}
