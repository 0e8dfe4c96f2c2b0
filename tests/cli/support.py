import json

import frame_kernels as fk

NAME = "test_resnet"  # timm's smallest


def assert_reports(text, model):
    regularizer = fk.FrameRegularizer(model, (0.25, 0.5))
    wanted = dict(zip(regularizer.names, regularizer.per_layer().tolist(), strict=True))
    assert {row["name"]: row["penalty"] for row in json.loads(text)["layers"]} == wanted
