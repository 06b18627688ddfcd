"""The least HTTP that lets `compare.py` drive OpenVINO, which PyPI ships without a server.

Usage: openvino_server.py MODEL_DIR PORT THREADS KV_PRECISION BATCH_TOKENS CACHE_PREFIXES
Streams only, greedy only. Token ids stand in for text, which can only favour OpenVINO.
"""

import base64
import http.client
import io
import itertools
import json
import select
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Reply:
    connection: socket.socket
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def send(self, event: object) -> None:
        self.connection.sendall(f"data: {json.dumps(event)}\n\n".encode())

    def token(self, token: int) -> None:
        self.completion_tokens += 1
        self.send({"choices": [{"text": f" {token}"}]})

    def finish(self) -> None:
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        self.send({"choices": [], "usage": usage})
        self.connection.close()


class Text:
    """OpenVINO GenAI's continuous batching over a paged KV cache."""

    def __init__(
        self, folder: Path, properties: dict[str, Any], batch_tokens: int, cache: bool
    ) -> None:
        import openvino_genai as genai

        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = cache
        scheduler.max_num_batched_tokens = batch_tokens
        scheduler.num_kv_blocks = 1200 if cache else 160  # of 32 tokens: enough for any workload
        self.pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self.running: list[tuple[Any, Reply]] = []
        self.ids = itertools.count()

    def add(self, request: dict[str, Any], reply: Reply) -> None:
        import numpy
        import openvino
        import openvino_genai as genai

        config = genai.GenerationConfig(max_new_tokens=request["max_tokens"], ignore_eos=True)
        prompt = openvino.Tensor(numpy.array([request["prompt"]], dtype=numpy.int64))
        reply.prompt_tokens = prompt.shape[1]
        self.running.append((self.pipeline.add_request(next(self.ids), prompt, config), reply))

    def step(self) -> bool:
        self.pipeline.step()
        for handle, reply in list(self.running):
            while handle.can_read():
                for output in handle.read().values():
                    for token in output.generated_ids:
                        reply.token(token)
            if handle.get_status().name != "RUNNING":
                reply.finish()
                self.running.remove((handle, reply))
        return bool(self.running)


class Vision:
    """optimum-intel on the OpenVINO runtime: GenAI has no pipeline for SmolVLM."""

    def __init__(self, folder: Path, properties: dict[str, Any], *_: object) -> None:
        from optimum.intel import OVModelForVisualCausalLM
        from transformers import AutoProcessor

        self.processor = AutoProcessor.from_pretrained(folder.with_name("hf"))
        self.model = OVModelForVisualCausalLM.from_pretrained(folder, ov_config=properties)

    def add(self, request: dict[str, Any], reply: Reply) -> None:
        from PIL import Image

        picture, question = request["messages"][0]["content"]
        image = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].split(",")[1])))
        chat = [{"role": "user", "content": [{"type": "image"}, question]}]
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = self.processor(text=text, images=[image], return_tensors="pt")
        reply.prompt_tokens = inputs["input_ids"].shape[1]
        tokens = self.model.generate(
            **inputs, max_new_tokens=request["max_tokens"], do_sample=False
        )
        for token in tokens[0, reply.prompt_tokens :].tolist():
            reply.token(token)
        reply.finish()

    def step(self) -> bool:
        return False


def main(
    folder: str, port: str, threads: str, kv_precision: str, batch_tokens: str, cache: str
) -> None:
    kind = Vision if (Path(folder) / "preprocessor_config.json").exists() else Text
    properties = {"INFERENCE_NUM_THREADS": int(threads), "KV_CACHE_PRECISION": kv_precision}
    engine = kind(Path(folder), properties, int(batch_tokens), cache == "1")
    listener = socket.create_server(("127.0.0.1", int(port)))
    busy = False
    while True:
        while select.select([listener], [], [], 0 if busy else None)[0]:
            connection = listener.accept()[0]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with connection.makefile("rb") as stream:
                stream.readline()
                body = stream.read(int(http.client.parse_headers(stream).get("Content-Length", 0)))
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            if body:
                engine.add(json.loads(body), Reply(connection))
                busy = True
            else:
                connection.sendall(b'{"data": [{"id": "openvino"}]}')
                connection.close()
        busy = engine.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
