"""Generated requests for every route of `/openapi.json`."""

MODEL_NAME = "tiny"
