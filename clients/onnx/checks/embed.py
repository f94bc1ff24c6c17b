"""A script that knows nothing of Ork. For each line that it reads, it embeds some sentences."""

import os
import sys

import numpy as np
import onnxruntime

model, inputs, output = sys.argv[1:]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
feeds = dict(np.load(inputs))


def embed() -> None:
    np.save(output, session.run(None, feeds)[0])


for line in sys.stdin:
    if line == "fork\n":
        if os.fork() == 0:
            embed()
            os._exit(0)
        assert os.wait()[1] == 0
    else:
        embed()
    print("done", flush=True)
