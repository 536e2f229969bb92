"""A small server with vLLM's endpoints, on stock transformers. Its `faults` are those that a real one has shown.

`server.on_request(path, body)` is called before each POST is served, and `server.spoil(path, reply)` may edit a reply.
"""

import contextlib
import http.server
import json
import threading
from pathlib import Path

import kit
import peft
import safetensors.torch
import torch

DEVELOPMENT_ENDPOINTS = ("/collective_rpc", "/update_weight_version", "/weight_info")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path in DEVELOPMENT_ENDPOINTS and not self.server.is_in_development_mode:
            return self.send_error(404)
        if self.path == "/weight_info":
            return self.reply({"weight_version": self.server.weight_version})
        return self.reply({"data": [{"id": "served", "max_model_len": self.server.context}]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.on_request(self.path, body)
        with server.lock, torch.no_grad():
            server.requests.append((self.path, body))
            if self.path in DEVELOPMENT_ENDPOINTS and not server.is_in_development_mode:
                return self.send_error(404)
            if "dies" in server.faults:
                return None
            if "hangs" in server.faults:
                return threading.Event().wait(0.3)
            if self.path == "/update_weight_version":
                server.weight_version = body["new_version"]
            elif self.path == "/v1/completions":
                if len(body["logit_bias"]) > 1024:
                    return self.send_error(400)
                if body["model"] != "served" and "ignores reloads" not in server.faults:
                    peft.set_peft_model_state_dict(server.model, server.adapters[body["model"]])
                return self.reply({"choices": [self.complete(body, index) for index in range(body["n"])]})
            elif self.path == "/v1/load_lora_adapter":
                server.adapters[body["lora_name"]] = peft.load_peft_weights(body["lora_path"], device="cpu")
            elif self.path == "/v1/unload_lora_adapter":
                del server.adapters[body["lora_name"]]
            elif self.path == "/collective_rpc" and "ignores reloads" not in server.faults:
                self.reload(body["kwargs"]["weights_path"])
            return self.reply({})

    def reload(self, folder):
        weights = safetensors.torch.load_file(Path(folder, "model.safetensors"))
        if "keeps its head" in self.server.faults:
            del weights["lm_head.weight"]
        if "lacks a tensor" in self.server.faults:
            del weights["model.embed_tokens.weight"]
        self.server.model.load_state_dict(weights, strict=False)

    def complete(self, body, index):
        faults = self.server.faults
        generator = torch.Generator().manual_seed(body["seed"] + index)
        answer, logprobs = [], []
        while len(answer) < (1 if "has a limit" in faults else body["max_tokens"]):
            logits = self.server.model(torch.tensor([body["prompt"] + answer])).logits[0, -1].float()
            logits[list(map(int, body["logit_bias"]))] += torch.tensor(list(body["logit_bias"].values()))
            scaled = (logits / body["temperature"]).log_softmax(-1)
            answer.append(int(scaled.exp().multinomial(1, generator=generator)))
            logprobs.append((logits.log_softmax(-1) if "gives raw log-probs" in faults else scaled)[answer[-1]].item())
            if answer[-1] in body["stop_token_ids"]:
                break
        return {"index": index, "token_ids": answer, "logprobs": {"token_logprobs": logprobs}}

    def reply(self, value):
        self.server.spoil(self.path, value)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *unused):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def serving(folder, *faults, context=1024, lora_rank=0):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.model = kit.stock(folder)
        if lora_rank:
            config = peft.LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
            server.model = peft.get_peft_model(server.model, config).eval()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.faults = set(faults)
        server.context = context
        server.is_in_development_mode = not lora_rank  # as with the command that a dry run prints
        server.weight_version = "default"
        server.adapters = {}
        server.requests = []
        server.lock = threading.Lock()
        server.on_request = server.spoil = lambda path, content: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
