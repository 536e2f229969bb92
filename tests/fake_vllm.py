"""A small server with vLLM's endpoints, on stock transformers. Its `faults` are those that a real one has shown."""

import contextlib
import http.server
import json
import threading
from pathlib import Path

import kit
import peft
import safetensors.torch
import torch


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "served", "max_model_len": self.server.context}]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock, torch.no_grad():
            server.requests.append((self.path, body))
            if "dies" in server.faults:
                return None
            if "hangs" in server.faults:
                return threading.Event().wait(0.3)
            if self.path == "/v1/completions":
                return self.reply({"choices": [self.complete(body, index) for index in range(body["n"])]})
            if "ignores reloads" in server.faults:
                return self.reply({})
            if self.path == "/collective_rpc":
                weights = safetensors.torch.load_file(Path(body["kwargs"]["weights_path"], "model.safetensors"))
                lacking = {"lm_head.weight": "keeps its head", "model.embed_tokens.weight": "lacks a tensor"}
                server.model.load_state_dict(
                    {k: v for k, v in weights.items() if lacking.get(k) not in server.faults}, False
                )
            if self.path == "/v1/load_lora_adapter":
                peft.set_peft_model_state_dict(server.model, peft.load_peft_weights(body["lora_path"], device="cpu"))
            return self.reply({})

    def complete(self, body, index):
        faults = self.server.faults
        generator = torch.Generator().manual_seed(body["seed"] + index)
        answer, logprobs = [], []
        while len(answer) < (1 if "has a limit" in faults else body["max_tokens"]):
            logits = self.server.model(torch.tensor([body["prompt"] + answer])).logits[0, -1]
            scaled = (logits / body["temperature"]).log_softmax(-1)
            answer.append(int(scaled.exp().multinomial(1, generator=generator)))
            logprobs.append((logits.log_softmax(-1) if "gives raw log-probs" in faults else scaled)[answer[-1]].item())
            if answer[-1] in body["stop_token_ids"]:
                break
        return {"index": index, "token_ids": answer, "logprobs": {"token_logprobs": logprobs}}

    def reply(self, value):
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
        server.faults, server.context, server.requests, server.lock = set(faults), context, [], threading.Lock()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
