// What only C can do to libork. The numbers are tested from Python, through the same functions.

#include <assert.h>
#include <ork.h>
#include <string.h>

#define REFUSED(call, cause) assert((call) == ORK_ERROR_INVALID && strstr(ork_last_error(), cause))

int main(void) {
    const int8_t w[2] = {3, 4}, x[2] = {10, 1};
    const int32_t id = 0;
    int32_t y = -1;
    const char *json;
    ork_client *client;
    ork_weight *weight = (ork_weight *)&y;

    assert(strlen(ork_last_error()) == 0 && strlen(ork_version()) > 0);
    REFUSED(ork_connect(NULL, NULL), "client is NULL");
    REFUSED(ork_connect_as(NULL, NULL, "urgent", &client), "priority is \"urgent\"");
    assert(ork_connect_as(NULL, "indexer", "batch", &client) == ORK_OK);
    assert(ork_status_json(client, &json) == ORK_OK);
    assert(strstr(json, "\"name\":\"indexer\"") && strstr(json, "\"priority\":\"batch\""));
    ork_client_free(client);

    assert(ork_connect(NULL, &client) == ORK_OK);
    REFUSED(ork_status_json(client, NULL), "json is NULL");

    REFUSED(ork_load(NULL, "i8", 1, 1, 2, w, 2, &weight), "client is NULL");
    assert(weight == NULL);
    REFUSED(ork_load(client, NULL, 1, 1, 2, w, 2, &weight), "weight_type is NULL");
    REFUSED(ork_load(client, "q9\xff", 1, 1, 2, w, 2, &weight), "does not know");
    REFUSED(ork_load(client, "i8", 1, 1, 2, NULL, 2, &weight), "data is NULL");
    REFUSED(ork_load(client, "i8", 1, 1, 2, w, 1, &weight), "is 2 bytes");
    REFUSED(ork_load(client, "i8", SIZE_MAX, SIZE_MAX, 2, w, 2, &weight), "over the limit");
    assert(ork_load(client, "i8", 1, 1, 2, w, 2, &weight) == ORK_OK);
    ork_client_free(client);

    REFUSED(ork_matmul(NULL, "i8", x, 1, &y, 0), "weight is NULL");
    REFUSED(ork_matmul(weight, "i8", NULL, 1, &y, 0), "x is NULL");
    REFUSED(ork_matmul(weight, "i8", x, 1, NULL, 0), "y is NULL");
    REFUSED(ork_matmul(weight, "i8", x, SIZE_MAX, &y, 0), "larger than memory");
    REFUSED(ork_matmul(weight, "i8", x, 1, &y, ORK_BACKEND_NPU | ORK_BACKEND_CPU), "two backends");
    REFUSED(ork_matmul(weight, "i8", x, 1, &y, 1u << 31), "unknown bit");
    REFUSED(ork_matmul_id(weight, "i8", x, 1, &id, SIZE_MAX, 2, &y, 0), "larger than memory");
    REFUSED(ork_get_rows(weight, NULL, 1, NULL, 0), "ids is NULL");
    assert(y == -1);

    // The weight outlives its client's handle.
    assert(ork_matmul(weight, "i8", NULL, 0, NULL, 0) == ORK_OK);
    assert(ork_matmul(weight, "i8", x, 1, &y, ORK_BACKEND_CPU) == ORK_OK && y == 34);
    assert(strcmp(ork_last_backend(), "cpu") == 0 && strlen(ork_last_tactic()) > 0);
    ork_weight_free(weight);
    ork_weight_free(NULL);
    ork_client_free(NULL);
    return 0;
}
