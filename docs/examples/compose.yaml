# llama.cpp's server in a container, on the host's Ork. Put a model in ./models/model.gguf, and run:
#   ORK_GROUP=$(getent group ork | cut -d: -f3) docker compose up
#
# After Ork's tarball, the host's folder of plug-ins is /usr/local/lib/ork.

services:
  llama:
    # ggml changes its plug-in interface without notice, so a newer image may not load the plug-in.
    image: ghcr.io/ggml-org/llama.cpp:server-b9282
    command: --model /models/model.gguf --host 0.0.0.0
    ports: ["127.0.0.1:8080:8080"]
    restart: unless-stopped
    user: "1000"
    group_add: ["${ORK_GROUP:?set it to the number of the group ork}"]
    cap_drop: [ALL]
    environment:
      GGML_BACKEND_PATH: /usr/lib/ork/libggml-ork.so
      LLAMA_ARG_OVERRIDE_TENSOR: "^$$=CPU" # Compose reads $$ as $
      ORK_REQUIRE: "1"
    volumes:
      - /run/ork:/run/ork:ro
      - /usr/lib/ork:/usr/lib/ork:ro
      - ./models:/models:ro
