"""A stand-in for vLLM's server, on loopback. It loads what it receives into an unquantised model, and samples that.

TRL's own client talks to it over HTTP. Only NCCL, which carries the tensors and needs a GPU, is replaced by a queue.
"""

import json
import queue
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import torch

VERSION = "0.32.0"  # later ones send the weights through vLLM's own classes


class StandIn:
    def __init__(self, model):
        self.model, self.quantisation, self.updates = model.eval(), None, 0
        self._tensors = queue.Queue()

    def send(self, iterator, **_):
        for _name, tensor in iterator:
            self._tensors.put(tensor.clone())

    @torch.no_grad()
    def load_weights(self, named):
        own = self.model.state_dict()
        for name, tensor in named:
            assert (tensor.shape, tensor.dtype) == (own[name].shape, own[name].dtype), name
            own[name].copy_(tensor)

    @torch.no_grad()
    def _sample(self, prompt, settings):
        ids, content = torch.tensor([prompt]), []
        for _ in range(settings["max_tokens"]):
            logprobs = self.model(ids).logits[0, -1].float().log_softmax(-1)
            token = int(logprobs.exp().multinomial(1))
            content.append({"token": f"token_id:{token}", "logprob": float(logprobs[token]), "top_logprobs": []})
            ids = torch.cat([ids, torch.tensor([[token]])], 1)
        return {
            "prompt_token_ids": prompt,
            "token_ids": ids[0, len(prompt) :].tolist(),
            "logprobs": {"content": content},
        }

    def answer(self, path, body):
        if path == "/update_weights":
            self.load_weights((name, self._tensors.get(timeout=60)) for name in body["update_info"]["names"])
            self.updates += 1
        if path == "/v1/completions":
            return {"choices": [self._sample(prompt, body) for prompt in body["prompt"] for _ in range(body["n"])]}
        config = {"model_config": {"quantization": self.quantisation, "logprobs_mode": "processed_logprobs"}}
        return {"data": [{"id": "model"}], "vllm_config": config, "success": True}


@contextmanager
def serving(model, monkeypatch):
    from trl.generation import vllm_client, vllm_generation

    stand_in = StandIn(model)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            reply = json.dumps(stand_in.answer(self.path, body)).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST
        log_message = staticmethod(lambda *_: None)

    for module in (vllm_client, vllm_generation):
        monkeypatch.setattr(module, "is_vllm_available", lambda min_version="0": min_version <= VERSION)
    monkeypatch.setattr(
        vllm_client, "NCCLWeightTransferEngine", SimpleNamespace(trainer_send_weights=stand_in.send), False
    )
    monkeypatch.setattr(vllm_client, "NCCLTrainerSendWeightsArgs", dict, False)
    nothing = {"communicator": None, "_preserved": []}
    monkeypatch.setattr(
        vllm_client.VLLMClient, "init_communicator", lambda client, device: vars(client).update(nothing)
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stand_in.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield stand_in
        finally:
            server.shutdown()
